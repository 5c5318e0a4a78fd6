#!/usr/bin/env python3
"""Starts the `serve` example and checks it with the `openai` client.

    scripts/check_server.py target/release/examples/serve MODEL          each endpoint, against `transformers`
    scripts/check_server.py target/release/examples/serve MODEL --soak 10000

MODEL is the folder of a chat model. The soak takes only its tokenizer, for a tiny seeded model, and needs Linux.
"""

import argparse
import contextlib
import http.client
import json
import os
import random
import re
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import openai
import torch
import transformers

KEY = "a-key-for-this-check"
CLIENTS = 64
CONTEXT = 256
WORDS = "the river runs past a mill and under two old bridges to é 😀".split()
MALFORMED = [
    b"{",
    b"[]",
    b"\xff\xfe",
    b"[" * 5000,
    b'{"prompt": 7}',
    b'{"prompt": []}',
    b'{"prompt": [4000000000]}',
    b'{"prompt": "a", "temperature": -1}',
    b'{"prompt": "a", "max_tokens": -1}',
    b'{"prompt": "a", "logprobs": 99}',
    b'{"prompt": "a", "logit_bias": {"4000000000": 1}}',
    b'{"prompt": "a", "n": 1000}',
]


@contextlib.contextmanager
def server(program: str, *arguments: str) -> Iterator[tuple[openai.OpenAI, int]]:
    environment = os.environ | {"OXYFUSE_API_KEY": KEY}
    with subprocess.Popen([program, *arguments, "--port", "0"], stdout=subprocess.PIPE, env=environment) as process:
        try:
            assert process.stdout is not None
            url = process.stdout.readline().decode().split()[-1]
            yield openai.OpenAI(base_url=url, api_key=KEY, max_retries=0), process.pid
        finally:
            process.terminate()


def refusal(client: openai.OpenAI, body: bytes, key: str = KEY) -> int:
    """The status, which must come with a message."""
    with contextlib.closing(http.client.HTTPConnection(client.base_url.host, client.base_url.port)) as connection:
        headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
        connection.request("POST", "/v1/completions", body, headers)
        response = connection.getresponse()
        assert json.load(response)["error"]["message"]
        return response.status


def check_endpoints(client: openai.OpenAI, folder: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    def expected(ids: list[int]) -> tuple[str, list[float]]:
        settings = {"max_new_tokens": 24, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        output = model.generate(torch.tensor([ids]), **settings)
        text = tokenizer.decode(output.sequences[0, len(ids) :], skip_special_tokens=True)
        return text, [logits.log_softmax(1).max().item() for logits in output.logits]

    name = client.models.list().data[0].id
    assert client.models.retrieve(name).id == name
    greedy: dict[str, Any] = {"model": name, "temperature": 0, "max_tokens": 24}

    prompt = "Emoji: 😀😀😀😀 日本語 😀😀😀"
    text, logprobs = expected(tokenizer.encode(prompt))
    whole = client.completions.create(prompt=prompt, logprobs=2, **greedy).choices[0]
    assert whole.text == text, (whole.text, text)
    torch.testing.assert_close(whole.logprobs.token_logprobs, logprobs, atol=1e-3, rtol=0)
    pieces = [chunk.choices[0].text for chunk in client.completions.create(prompt=prompt, stream=True, **greedy)]
    assert "".join(pieces) == text, pieces
    print(pieces)

    messages: list[Any] = []
    for question in ["What is the capital of France?", "And of Spain?"]:
        messages.append({"role": "user", "content": question})
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        text, logprobs = expected(ids)
        answer = client.chat.completions.create(messages=messages, logprobs=True, top_logprobs=3, **greedy)
        choice, usage = answer.choices[0], answer.usage
        assert (choice.message.content, usage.prompt_tokens, usage.completion_tokens) == (text, len(ids), len(logprobs))
        best = [token.top_logprobs[0].logprob for token in choice.logprobs.content]
        torch.testing.assert_close(best, logprobs, atol=1e-3, rtol=0)
        with client.chat.completions.stream(messages=messages, stream_options={"include_usage": True}, **greedy) as own:
            streamed = own.get_final_completion()
        assert (streamed.choices[0].message.content, streamed.usage.total_tokens) == (text, usage.total_tokens)
        print(repr(text), usage.prompt_tokens_details.cached_tokens, "of", len(ids), "tokens were cached")
        messages.append({"role": "assistant", "content": text})

    stopped = client.chat.completions.create(messages=messages[:-1], stop=text[5:11], **greedy).choices[0]
    assert (stopped.message.content, stopped.finish_reason) == (text[: text.index(text[5:11])], "stop")
    sampled = greedy | {"prompt": ["Once", "Twice"], "n": 2, "temperature": 1.0, "top_p": 0.9, "seed": 7}
    first, second = ([choice.text for choice in client.completions.create(**sampled).choices] for _ in range(2))
    assert first == second and len(set(first)) == 4, (first, second)
    forced = client.completions.create(prompt="a", logit_bias={str(ids[-2]): 100}, **greedy).choices[0].text
    assert forced == tokenizer.decode([ids[-2]] * 24), forced
    assert [refusal(client, body) for body in MALFORMED] == [400] * len(MALFORMED)
    assert (refusal(client, b"{}", key=KEY[:-1]), refusal(client, b" " * (5 << 20))) == (401, 413)


def write_tiny_model(source: str, folder: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), max_position_embeddings=CONTEXT, initializer_range=0.3, **sizes
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def ask(client: openai.OpenAI, case: int, stream: bool, leave_after: int | None = None) -> str:
    """The same case must always get the same text."""
    own = random.Random(case)
    text = " ".join(WORDS * own.randrange(4) + own.choices(WORDS, k=own.randrange(1, 40)))
    options: dict[str, Any] = {"model": "tiny", "max_tokens": own.randrange(1, 24), "seed": case, "stream": stream}
    options |= own.choice([{"temperature": 0}] * 5 + [{}, {"extra_body": {"min_p": 0.1}}, {"frequency_penalty": 1}])
    if leave_after is not None:
        options["max_tokens"] = 100
    is_chat = case % 2 == 0
    if is_chat:
        answer = client.chat.completions.create(messages=[{"role": "user", "content": text}], **options)
    else:
        answer = client.completions.create(prompt=text, **options)
    if not stream:
        assert answer.choices[0].finish_reason
        return answer.choices[0].message.content if is_chat else answer.choices[0].text
    with answer:
        choices = [chunk.choices[0] for _, chunk in zip(range(leave_after or CONTEXT), answer, strict=False)]
    assert leave_after or choices[-1].finish_reason
    return "".join(choice.delta.content if is_chat else choice.text for choice in choices)


def soak(client: openai.OpenAI, process: int, requests: int) -> None:
    alone = [ask(client, case, stream=False) for case in range(200)]

    def request(index: int) -> str:
        own = random.Random(f"request {index}")
        kind, case = own.random(), own.randrange(len(alone))
        if kind < 0.07:
            assert refusal(client, own.choice(MALFORMED)) == 400
            return "malformed, 400"
        if kind < 0.1:
            assert refusal(client, json.dumps({"prompt": "a " * CONTEXT}).encode()) == 400
            return "too long, 400"
        if kind < 0.11:
            assert refusal(client, b" " * (2 << 20)) == 413
            return "too large, 413"
        try:
            if kind < 0.18:
                ask(client, case, stream=True, leave_after=own.randrange(1, 4))
                return "left a stream"
            if kind < 0.21:
                ask(client.with_options(timeout=0.05), case, stream=False, leave_after=0)
            else:
                text = ask(client, case, stream=kind < 0.6)
                assert text == alone[case], (case, text, alone[case])
            return "answered"
        except openai.APITimeoutError:
            assert kind < 0.21
            return "gave up waiting"
        except openai.RateLimitError:
            return "queue full, 429"

    outcomes: Counter[str] = Counter()
    resident, start = [], time.monotonic()
    with ThreadPoolExecutor(CLIENTS) as clients:
        for outcome in clients.map(request, range(requests)):
            outcomes[outcome] += 1
            if outcomes.total() % (requests // 10) == 0:
                resident.append(
                    int(re.findall(r"VmRSS:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[0]) >> 10
                )
                print(f"{outcomes.total()} requests, {time.monotonic() - start:.0f} s, {resident[-1]} MiB", flush=True)
    print(dict(outcomes))
    assert ask(client, 0, stream=True) == alone[0]
    assert resident[-1] <= 1.1 * max(resident[:5]), "the memory is still growing"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program")
    parser.add_argument("model")
    parser.add_argument("--soak", type=int, metavar="REQUESTS")
    args, for_server = parser.parse_known_args()
    if args.soak:
        with tempfile.TemporaryDirectory() as folder:
            write_tiny_model(args.model, folder)
            # Few pages and a short queue, so that requests are preempted and turned away.
            sizes = ["--cache-tokens", "2048", "--batch", "32", "--queue", "40"]
            with server(args.program, folder, *sizes, *for_server) as (client, process):
                soak(client, process, args.soak)
    else:
        with server(args.program, args.model, *for_server) as (client, _):
            check_endpoints(client, args.model)
    print("passed")


if __name__ == "__main__":
    main()
