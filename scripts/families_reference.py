#!/usr/bin/env python3
"""Small seeded models of each family, with random settings, and what transformers computes with them.

write DIR     makes the folders that tests/suite/models/families.rs reads
check DIR     opens what that test trained and saved, with transformers 4 or 5 and with peft
"""

import argparse
import json
import random
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

Settings = dict[str, Any]
State = dict[str, torch.Tensor]

VOCAB, TIME = 23, 9
DECODERS = ["gpt2", "llama", "mistral", "mixtral", "phi3", "qwen2", "qwen3", "qwen3_moe", "gemma2", "gemma3_text"]
ENCODERS = ["bert", "roberta", "xlm-roberta", "distilbert"]
TEXT_TASKS = ["", "ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering", "ForMaskedLM"]
IS_NEW = not transformers.__version__.startswith("4")
# The other kinds of attention leave out Gemma's soft cap, and those of experts need aligned sizes.
EAGER = {"attn_implementation": "eager"} | ({"experts_implementation": "eager"} if IS_NEW else {})
pick = random.choice


def flag() -> bool:
    return random.random() < 0.5


def rope(pairs: int, kinds: list[str]) -> Settings:
    def factors() -> list[float]:
        return [1 + 2 * random.random() for _ in range(pairs)]

    original = {"original_max_position_embeddings": pick([8, 12])}
    kind = pick(kinds)
    own: dict[str, Settings] = {
        "default": {},
        "linear": {"factor": 2.0},
        "dynamic": {"factor": 3.0},
        "yarn": {"factor": 4.0} | original,
        "llama3": {"factor": 4.0, "low_freq_factor": 0.5, "high_freq_factor": 1.5} | original,
        "longrope": {"short_factor": factors(), "long_factor": factors()} | original,
    }
    return {"rope_type": kind, "rope_theta": pick([20.0, 500.0])} | own[kind]


def decoder(family: str) -> Settings:
    heads, layers = pick([2, 4]), pick([2, 3])
    common = {"vocab_size": VOCAB, "tie_word_embeddings": flag(), "pad_token_id": pick([0, 3]), "eos_token_id": 1}
    common |= {"bos_token_id": 2}
    if family == "gpt2":
        sizes = {"n_embd": 8, "n_head": heads, "n_layer": layers, "n_positions": 32, "n_inner": pick([None, 12])}
        return common | sizes | {"scale_attn_by_inverse_layer_idx": flag()}
    features = 8 // heads if family == "phi3" else pick([4, 6])
    settings: Settings = common | {
        "hidden_size": 8,
        "intermediate_size": pick([6, 10]),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": pick([1, 2]),
        "head_dim": features,
        "max_position_embeddings": 32,
        "rms_norm_eps": pick([1e-6, 1e-2]),
        "hidden_activation" if "gemma" in family else "hidden_act": pick(["silu", "gelu", "gelu_pytorch_tanh"]),
        "attention_bias": flag(),
        "rope_parameters": rope(features // 2, ["default", "linear", "dynamic", "yarn", "llama3", "longrope"]),
    }
    kinds = pick([None, [pick(["full_attention", "sliding_attention"]) for _ in range(layers)]])
    if family == "llama":
        settings["mlp_bias"] = flag()
    elif "qwen" in family:
        settings |= {"use_sliding_window": flag(), "sliding_window": 4, "max_window_layers": pick([0, 1])}
        if settings["use_sliding_window"] and family != "qwen3_moe":
            settings["layer_types"] = kinds
    elif "gemma" in family:
        settings |= {"sliding_window": 4, "layer_types": kinds, "query_pre_attn_scalar": pick([2, 7])}
        settings |= {"final_logit_softcapping": pick([None, 2.0]), "attn_logit_softcapping": pick([None, 1.5])}
    else:
        settings["sliding_window"] = pick([None, 3, 5])
    if family == "gemma3_text":
        settings |= {"sliding_window_pattern": pick([2, 3]), "use_bidirectional_attention": random.random() < 0.2}
        full, sliding = rope(0, ["default", "linear", "yarn"]), rope(0, ["default"])
        settings["rope_parameters"] = {"full_attention": full, "sliding_attention": sliding}
    if family == "phi3":
        share = pick([0.5, 1.0])
        settings |= {"hidden_size": 4 * heads, "head_dim": 4, "original_max_position_embeddings": pick([8, 12])}
        settings["rope_parameters"] = rope(int(2 * share), ["default", "longrope"]) | {"partial_rotary_factor": share}
    if family == "mixtral":
        settings |= {"num_local_experts": pick([2, 3]), "num_experts_per_tok": pick([1, 2])}
    if family == "qwen3_moe":
        settings |= {"num_experts": 3, "num_experts_per_tok": pick([1, 2]), "moe_intermediate_size": 4}
        settings |= {"norm_topk_prob": flag(), "decoder_sparse_step": pick([1, 2]), "mlp_only_layers": pick([[], [0]])}
    return settings


def blocks() -> Settings:
    return {
        "hidden_size": 8,
        "num_hidden_layers": pick([1, 2]),
        "num_attention_heads": pick([1, 2]),
        "intermediate_size": pick([6, 12]),
        "hidden_act": pick(["gelu", "quick_gelu", "silu"]),
        "layer_norm_eps": pick([1e-12, 1e-2]),
    }


def encoder(family: str) -> Settings:
    common = {"vocab_size": VOCAB, "max_position_embeddings": 16, "pad_token_id": pick([0, 1, 3])}
    common |= {"tie_word_embeddings": flag()}
    if family == "distilbert":
        sizes = {"dim": 8, "hidden_dim": pick([6, 12]), "n_layers": 2, "n_heads": pick([1, 2])}
        return common | sizes | {"activation": pick(["gelu", "relu"]), "sinusoidal_pos_embds": flag()}
    return common | blocks() | {"type_vocab_size": pick([2, 3]), "is_decoder": random.random() < 0.2}


def seq2seq(family: str) -> Settings:
    common = {"vocab_size": VOCAB, "d_model": 8, "pad_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 2}
    common |= {"tie_word_embeddings": flag()}
    if family == "t5":
        return common | {
            "d_kv": pick([2, 6]),
            "d_ff": 10,
            "num_layers": 2,
            "num_decoder_layers": pick([1, 2]),
            "num_heads": pick([1, 3]),
            "relative_attention_num_buckets": pick([4, 8, 9]),
            "relative_attention_max_distance": pick([6, 16]),
            "feed_forward_proj": pick(["relu", "gated-gelu", "gated-silu"]),
        }
    sides = {
        f"{side}_{key}": pick(sizes)
        for side in ["encoder", "decoder"]
        for key, sizes in [("layers", [1, 2]), ("attention_heads", [1, 2]), ("ffn_dim", [6, 10])]
    }
    own: Settings = {"num_mel_bins": 4, "max_source_positions": 5, "max_target_positions": 24, "bos_token_id": 1}
    own |= {"activation_function": pick(["gelu", "relu"]), "scale_embedding": flag(), "begin_suppress_tokens": [1, 4]}
    return common | sides | own


def image(family: str) -> Settings:
    channels = {"num_channels": pick([1, 3])}
    patches = blocks() | channels | {"image_size": 6, "patch_size": pick([2, 3])}
    if family == "clip":
        text = {"vocab_size": VOCAB, "max_position_embeddings": 12, "bos_token_id": 0, "eos_token_id": pick([2, 5])}
        return {"vision_config": patches, "text_config": blocks() | text, "projection_dim": 5}
    stages = channels | {"depths": [pick([1, 2]), 1], "hidden_act": pick(["silu", "gelu"])}
    resnet = {"embedding_size": pick([3, 4]), "hidden_sizes": [4, 8], "layer_type": pick(["basic", "bottleneck"])}
    convnext = {"patch_size": pick([2, 3]), "num_stages": 2, "hidden_sizes": [4, 6]}
    return {
        "vit": patches | {"qkv_bias": flag(), "pooler_act": pick(["tanh", "gelu"])},
        "dinov2": patches | {"mlp_ratio": pick([1, 2]), "use_swiglu_ffn": flag(), "use_mask_token": flag()},
        "convnext": stages | convnext | {"layer_scale_init_value": pick([0.0, 0.1]), "layer_norm_eps": 1e-2},
        "resnet": stages | resnet | {"downsample_in_first_stage": flag(), "downsample_in_bottleneck": flag()},
    }[family]


def inputs_for(kind: str, config: transformers.PretrainedConfig) -> dict[str, State]:
    """The keyword arguments of each pass. `valid` marks the outputs that mean something."""
    if kind in ["image", "clip"]:
        own = getattr(config, "vision_config", config)
        sides = {"dinov2": (9, 6), "convnext": (12, 14), "resnet": (20, 17)}.get(config.model_type, (6, 6))
        images = {"pixel_values": torch.randn(2, own.num_channels, *sides)}
        if kind == "image":
            return {"plain": images}
    ids = torch.randint(6, VOCAB, (3, TIME))
    mask = torch.arange(TIME) < torch.tensor([[TIME], [4], [7]])
    if kind == "clip":
        ids[:, 3] = config.text_config.eos_token_id
        return {"padded": images | {"input_ids": ids * mask, "attention_mask": mask}}
    if kind == "language" and flag():
        mask = mask.flip(1)
    padded = {"input_ids": ids.masked_fill(~mask, config.pad_token_id), "attention_mask": mask}
    if kind == "seq2seq":
        target = {"decoder_input_ids": torch.randint(0, VOCAB, (3, 7))}
        if config.model_type == "whisper":
            return {"plain": target | {"input_features": torch.randn(3, 4, 10)}}
        return {"plain": target | {"input_ids": ids}, "padded": target | padded}
    passes = {"plain": {"input_ids": ids}, "padded": padded}
    if hasattr(config, "type_vocab_size"):
        padded["token_type_ids"] = torch.randint(0, 2, (3, TIME))
    if kind == "language" and not getattr(config, "use_bidirectional_attention", False):
        lengths = [[4, 5], [TIME], [2, 1, 6]]
        positions = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in lengths])
        passes["packed"] = {"input_ids": ids, "position_ids": positions}
    return passes


def output_of(result: transformers.utils.ModelOutput, kind: str) -> torch.Tensor:
    if "start_logits" in result:
        return torch.stack([result.start_logits, result.end_logits], -1)
    names = ["logits", "logits_per_image", "pooler_output" if kind == "image" else "last_hidden_state"]
    output = next(result[name] for name in names if name in result)
    return output.flatten(1) if kind == "image" else output


def wave(like: torch.Tensor) -> torch.Tensor:
    steps = torch.arange(like.numel())
    return (((steps * steps + 7919) % 10007).double() / 5003 - 1).float().reshape(like.shape)


def architecture(kind: str, config: transformers.PretrainedConfig, task: str) -> Callable[..., torch.nn.Module]:
    automatic = {"language": "ForCausalLM", "seq2seq": "ForSeq2SeqLM", "clip": ""}.get(kind, task)
    automatic = "ForSpeechSeq2Seq" if config.model_type == "whisper" else automatic
    return getattr(transformers, f"AutoModel{automatic}")._model_mapping[type(config)]


def write_case(folder: Path, kind: str, family: str, task: str, stride: int) -> None:
    make = {"language": decoder, "seq2seq": seq2seq, "image": image, "clip": image}
    settings = make.get(kind, decoder if family in DECODERS else encoder)(family)
    labels = {"num_labels": 3} if "Classification" in task else {}
    config = transformers.AutoConfig.for_model(family, **settings, **labels)
    model_class: Any = architecture(kind, config, task)
    model = model_class(config)
    for name, x in model.state_dict().items():
        if x.is_floating_point():
            is_gain = x.ndim == 1 and name.endswith(("weight", "var")) and "gemma" not in family
            x.copy_(torch.rand_like(x) + 0.5 if is_gain else torch.randn_like(x) * (0.15 if x.ndim == 4 else 0.4))
    model.save_pretrained(folder)

    def load() -> torch.nn.Module:
        return model_class.from_pretrained(folder, **EAGER)

    model, loss = load(), torch.zeros(())
    expected: State = {}
    for name, inputs in inputs_for(kind, config).items():
        extra = {"use_cache": False} if kind == "language" else {}
        extra |= {"output_router_logits": True} if kind == "language" and hasattr(config, "num_experts") else {}
        result = model(**inputs, **extra, output_hidden_states=True)
        output = output_of(result, kind)
        is_by_token = kind in ["language", "text"] and output.ndim == 3 and "attention_mask" in inputs
        valid = inputs["attention_mask"][..., None] if is_by_token else torch.tensor(True)
        loss = loss + (output * wave(output) * valid).mean()
        expected |= {f"{name}.{key}": x for key, x in (inputs | {"valid": valid, "output": output * valid}).items()}
        if result.get("aux_loss") is not None:
            expected[f"{name}.aux_loss"] = result.aux_loss
        if name == "plain":
            states = result.get("hidden_states") or result["decoder_hidden_states"]
            expected |= {"states": torch.tensor(len(states)), "state": states[-2].flatten()[::stride]}
    loss.backward()
    if kind in ["language", "seq2seq"] and not getattr(config, "use_bidirectional_attention", False):
        expected |= generated(load, kind, expected)

    # Saved as if they were the weights, the gradients get the names and layouts of a file.
    for parameter in model.parameters():
        parameter.data = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    with tempfile.TemporaryDirectory() as scratch:
        model.save_pretrained(scratch)
        gradients = load_file(f"{scratch}/model.safetensors")
    expected["gradients"] = torch.cat([gradients[name].flatten().float() for name in sorted(gradients)])[::stride]
    expected["stride"] = torch.tensor(stride)
    save_file({key: x.detach().contiguous().clone() for key, x in expected.items()}, folder / "expected.safetensors")


def generated(load: Callable[[], torch.nn.Module], kind: str, expected: State) -> State:
    """Eight tokens for each row, greedily and by beams, with -1 after the end."""
    keys = ["input_features"] if "plain.input_features" in expected else ["input_ids", "attention_mask"]
    name = "padded" if kind == "seq2seq" and len(keys) > 1 else "plain"
    inputs = {key: expected[f"{name}.{key}"] for key in keys if f"{name}.{key}" in expected}
    if kind == "language":
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    results = {}
    for key, beams in [("greedy", 1), ("beams", 3)][: 1 if "input_features" in inputs else 2]:
        # Whisper's own `generate` is for speech, and the general one takes any features.
        ids = transformers.GenerationMixin.generate(load(), **inputs, max_new_tokens=8, num_beams=beams)
        ids = ids[:, TIME if kind == "language" else 1 :]
        results[key] = ids.masked_fill((ids == 1).cumsum(1) - (ids == 1).long() > 0, -1)
    return results


def write(root: Path, rounds: int, seed: int, stride: int) -> None:
    for number in range(seed, seed + rounds):
        random.seed(number)
        torch.manual_seed(number)
        cases = [("language", family, "") for family in DECODERS]
        cases += [("text", family, TEXT_TASKS[(number + at + 1) % 5]) for at, family in enumerate(ENCODERS)]
        cases += [("text", pick(DECODERS[:-1]), TEXT_TASKS[(number + 1) % 3]), ("clip", "clip", "")]
        cases += [("seq2seq", "t5", ""), ("seq2seq", "whisper", "")]
        for at, family in enumerate(["vit", "dinov2", "convnext", "resnet", "clip"]):
            is_bare = family != "clip" and (number + at) % 3 == 1
            cases.append(("image", family, "" if is_bare else "ForImageClassification"))
        for kind, family, task in cases:
            write_case(root / f"{kind}-{family}-{number}", kind, family, task, stride)


def check(root: Path) -> None:
    import peft

    failures, worst, folders = 0, {"tuned": 0.0, "adapted": 0.0}, sorted(root.iterdir())
    for folder in folders:
        kind, results = folder.name.split("-")[0], load_file(folder / "results.safetensors")
        inputs = {key.removeprefix("input."): x for key, x in results.items() if key.startswith("input.")}
        try:
            name = json.loads((folder / "tuned/config.json").read_text())["architectures"][0]
            model, report = getattr(transformers, name).from_pretrained(
                folder / "tuned", **EAGER, output_loading_info=True
            )
            assert not any(report.values()), report
            for stage in [stage for stage in worst if stage in results]:
                if stage == "adapted":
                    # These have the names of version 5.
                    if not IS_NEW and folder.name.split("-")[1] in ["vit", "dinov2"]:
                        continue
                    with warnings.catch_warnings():
                        warnings.filterwarnings("error", ".*keys.*")
                        model = peft.PeftModel.from_pretrained(model, folder / stage)
                error = ((output_of(model(**inputs), kind) - results[stage]) * results["valid"]).abs().max().item()
                assert error < 1e-4, f"{stage} is off by {error}"
                worst[stage] = max(worst[stage], error)
        except Exception as error:
            failures += 1
            print(f"{folder.name}: {type(error).__name__}: {str(error)[:300]}")
    print(f"transformers {transformers.__version__}: {failures} of {len(folders)} failed; the rest are within {worst}")
    raise SystemExit(failures > 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["write", "check"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=1, help="how many models of each family")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--stride", type=int, default=5, help="keep every so manyth element of the gradients")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if args.action == "write":
        write(args.folder, args.rounds, args.seed, args.stride)
    else:
        check(args.folder)


if __name__ == "__main__":
    main()
