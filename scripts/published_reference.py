#!/usr/bin/env python3
"""What transformers and sentence-transformers make of a text, an image or a sound with some published models.

tests/hub/results.rs reads the file that this writes.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import save_file
from sentence_transformers import SentenceTransformer

TEXTS = ["Translate to German: Ada Lovelace wrote her notes in London, in 1843.", "What a dull film."]
IMAGE = Path(__file__).parent.parent / "tests/fixtures/images/dogs/palette.png"
TEXT_MODELS = {
    "dslim/bert-base-NER": hf.AutoModelForTokenClassification,
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": hf.AutoModelForSequenceClassification,
    "FacebookAI/roberta-base": hf.AutoModelForMaskedLM,
}
IMAGE_MODELS = {
    "google/vit-base-patch16-224": hf.AutoModelForImageClassification,
    "facebook/dinov2-small": hf.AutoModel,
    "microsoft/resnet-50": hf.AutoModelForImageClassification,
}


def wave(count: int) -> np.ndarray:
    steps = np.arange(count, dtype=np.int64)
    return ((steps * steps % 10007) / 5003 - 1).astype(np.float32)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--kept", type=int, default=400, help="about how many elements of each output are kept")
    args = parser.parse_args()
    results = {"kept": torch.tensor(args.kept)}

    def keep(name: str, output: torch.Tensor) -> None:
        results[name] = output.flatten()[:: output.numel() // args.kept + 1].clone()

    name = "sentence-transformers/all-MiniLM-L6-v2"
    keep(name, SentenceTransformer(name).encode(TEXTS, convert_to_tensor=True))
    for name, kind in TEXT_MODELS.items():
        inputs = hf.AutoTokenizer.from_pretrained(name)(TEXTS, padding=True, return_tensors="pt")
        logits = kind.from_pretrained(name)(**inputs).logits
        keep(name, logits[inputs.attention_mask.bool()] if logits.ndim == 3 else logits)

    name = "google/flan-t5-small"
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(name)
    inputs = hf.AutoTokenizer.from_pretrained(name)(TEXTS, padding=True, return_tensors="pt")
    results[f"{name}.tokens"] = tokens = model.generate(**inputs, max_new_tokens=32)
    keep(name, model(**inputs, decoder_input_ids=tokens).logits)

    pixels = Image.fromarray(((wave(3 * 301 * 417) + 1) * 127).astype(np.uint8).reshape(301, 417, 3))
    for name, kind in IMAGE_MODELS.items():
        images = [pixels, Image.open(IMAGE).convert("RGB")]
        result = kind.from_pretrained(name)(**hf.AutoImageProcessor.from_pretrained(name)(images, return_tensors="pt"))
        keep(name, result.logits if "logits" in result else result.pooler_output)

    name = "openai/whisper-tiny"
    model, processor = hf.AutoModelForSpeechSeq2Seq.from_pretrained(name), hf.AutoProcessor.from_pretrained(name)
    features = processor(wave(50_000) / 4, sampling_rate=16_000, return_tensors="pt").input_features
    keep(name, model(features, decoder_input_ids=torch.tensor([[50258, 50259, 50359, 50363]])).logits)
    results[f"{name}.tokens"] = model.generate(features)
    save_file(results, args.out)


if __name__ == "__main__":
    main()
