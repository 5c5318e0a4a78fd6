#!/usr/bin/env python3
"""The `serve` workload of examples/bench, with the continuous batching of `transformers`. It prints a line of JSON.

`generate_batch` takes one length for all answers, so this gives the requests to the manager that `generate_batch` runs.
"""

import argparse
import json
import sys
import time

import torch
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig, LlamaConfig
from transformers.generation.continuous_batching import ContinuousBatchingManager

REQUESTS = 256
VOCAB = 128_256


def request(index: int, run: int, is_small: bool) -> tuple[list[int], int]:
    prompt, answer = ((100 + index * stride % 901) // (10 if is_small else 1) for stride in (557, 383))
    return [(run * REQUESTS + index + at * at * 31) % VOCAB for at in range(prompt)], answer


def run_all(manager: ContinuousBatchingManager, run: int, is_small: bool) -> tuple[float, int, list[float]]:
    """The seconds for all the requests, their new tokens, and the seconds until each one's first, in order."""
    requests = [request(index, run, is_small) for index in range(REQUESTS)]
    start, tokens = time.perf_counter(), 0
    for prompt, answer in requests:
        manager.add_request(prompt, max_new_tokens=answer, record_timestamps=True)
    waits: list[float] = []
    while len(waits) < REQUESTS:
        result = manager.get_result(timeout=1)
        if result is None:
            assert manager.is_running(), "the manager has stopped"
        elif result.is_finished():
            assert result.error is None, result.error
            tokens += len(result.generated_tokens)
            waits.append(result.timestamps[0] - start)
    return time.perf_counter() - start, tokens, sorted(waits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--small", action="store_true", help="a tenth of the lengths")
    parser.add_argument("--attention", help="an `attn_implementation`, such as flash_attention_3")
    parser.add_argument("--config", type=json.loads, default={}, help="fields of ContinuousBatchingConfig, as JSON")
    args = parser.parse_args()

    is_cpu = args.device == "cpu"
    layers, width, heads = (2, 256, 4) if is_cpu else (16, 2048, 32)
    config = LlamaConfig(
        vocab_size=VOCAB,
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=4 * width,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
        max_position_embeddings=2048,
        tie_word_embeddings=True,
    )
    dtype = torch.float32 if is_cpu else torch.bfloat16
    with torch.device(args.device):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=args.attention).eval()
    with model.continuous_batching_context_manager(
        GenerationConfig(do_sample=False, eos_token_id=-1),
        continuous_batching_config=ContinuousBatchingConfig(**args.config),
    ) as manager:
        warmup = run_all(manager, 0, args.small)[0]
        print(f"the first pass took {warmup:.1f} s", file=sys.stderr, flush=True)
        seconds, tokens, waits = run_all(manager, 1, args.small)
    ranks = {"least": 0, "median": REQUESTS // 2, "most": -1}
    result = {
        "workload": "serve",
        "mode": "transformers",
        "device": "cpu" if is_cpu else torch.cuda.get_device_name(args.device),
        "tokens": tokens,
        "tokens_per_s": round(tokens / seconds),
        "first_token_ms": {name: round(1e3 * waits[rank]) for name, rank in ranks.items()},
        "warmup_s": round(warmup, 3),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
