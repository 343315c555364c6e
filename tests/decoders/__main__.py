"""Tries every causal language model that the transformers library lists, as a tiny random checkpoint.

Each is imported, and run on torch in float32 over a prefill, an extend and two decode steps. It either matches the
library or is refused. The exit status is 1 if one is wrong, or if graphc crashes.
"""

import argparse
import collections
import multiprocessing
import sys
import tempfile
import traceback
import warnings

import torch
import transformers
from support import decoders
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import graphc
from graphc import _import

TOLERANCE, MOST_WEIGHTS = 2e-4, 30_000_000


def tiny(model_type, folder):
    try:
        return _tiny(decoders.tiny_config(model_type), folder)
    except Exception:  # some models have no default head size, or need the heads to fill the hidden size
        return _tiny(decoders.tiny_config(model_type, head_dim=16), folder)


def _tiny(config, folder):
    with torch.device("meta"):
        count = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if count > MOST_WEIGHTS:
        raise ValueError(f"it still has {count:,} weights")
    model = decoders.tiny_model(config, folder)
    if not model(torch.arange(2, 32)[None], use_cache=False).logits.isfinite().all():
        raise ValueError("its logits are not finite")
    return model


def outcome(model_type):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        try:
            model = tiny(model_type, folder)
        except Exception as error:
            return model_type, "no tiny model", f"{type(error).__name__}: {error}"
        try:
            imported = _import.translated(folder, None, {}, None, (), ())
        except graphc.GraphcError as error:
            return model_type, "refused", str(error).replace(f"{folder}: ", "")
        except Exception:
            return model_type, "CRASHED", traceback.format_exc()[-300:]
        try:
            errors = torch.tensor(decoders.errors(model, decoders.specs_of(imported), folder, "torch", "float32"))
        except Exception:
            return model_type, "CRASHED", traceback.format_exc()[-300:]
    return model_type, "matches" if errors.max() <= TOLERANCE else "WRONG", f"{errors.max():.1e}"


def main():
    parser = argparse.ArgumentParser(prog="make test-decoders", description=__doc__)
    parser.add_argument("model_types", nargs="*", default=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--jobs", type=int, default=2)
    arguments, counts = parser.parse_args(), collections.Counter()
    with multiprocessing.get_context("fork").Pool(arguments.jobs, maxtasksperchild=20) as pool:
        for model_type, verdict, detail in pool.imap(outcome, arguments.model_types):
            print(f"{model_type:28} {verdict:14} {' '.join(detail.split())[:330]}", flush=True)
            counts[verdict] += 1
    totals = ", ".join(f"{verdict}: {count}" for verdict, count in counts.most_common())
    print(f"Of {counts.total()} models in transformers {transformers.__version__}, {totals}")
    return bool(counts["WRONG"] or counts["CRASHED"])


if __name__ == "__main__":
    sys.exit(main())
