"""The name of a device: a kind, and perhaps an index, as in `cpu` or `cuda:1`."""


def kind_of(device: str) -> str:
    return device.partition(":")[0]


def index_of(device: str) -> int:
    return int(device.partition(":")[2] or 0)
