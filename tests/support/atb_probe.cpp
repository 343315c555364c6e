// Calls the library that writes msprobe's ATB dumps, as ATB does. Each line of the input is: dtype dims file path.
#include <fstream>
#include <iostream>
#include <iterator>
#include <string>
#include <vector>

namespace atb {
struct Probe {
    static bool IsTensorNeedSave(const std::vector<long>&, const std::string&);
    static void UpdateConfig();
    static bool ReportOperationGraphEnable();
    static void ReportOperationGraph(const std::string&, const std::string&);
    static void SaveTensor(const std::string&, const std::string&, const std::string&, const void*, unsigned long,
                           const std::string&);
};
}

static std::string contents(const std::string& path) {
    std::ifstream file(path, std::ios::binary);
    return {std::istreambuf_iterator<char>(file), {}};
}

int main(int, char** arguments) {
    atb::Probe::IsTensorNeedSave({0}, "Layer");
    atb::Probe::UpdateConfig();
    atb::Probe::ReportOperationGraph("Layer_0", contents(arguments[1]));
    for (std::string dtype, dims, file, path; std::cin >> dtype >> dims >> file >> path;) {
        std::string data = contents(file);
        atb::Probe::SaveTensor("2", dtype, dims, data.data(), data.size(), path);
    }
}
