"""Reranks each query's search results with a pretrained cross-encoder."""

import json
import random
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

NAME = "cross-encoder/ms-marco-MiniLM-L6-v2"
device = "cuda" if torch.cuda.is_available() else "cpu"
candidates = 100 if device == "cuda" else 8

tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForSequenceClassification.from_pretrained(NAME).to(device)
model.eval()

chance = random.Random(0)
words = sorted(word for word in tokenizer.get_vocab() if word.isalpha())
passages = [" ".join(chance.choices(words, k=chance.randint(20, 50))) for _ in range(2000)]
queries = [" ".join(chance.choices(words, k=chance.randint(3, 8))) for _ in range(2000)]

ranking = {}
for query in queries:
    found = chance.sample(passages, candidates)
    inputs = tokenizer(
        [query] * len(found), found, padding=True, truncation=True, return_tensors="pt"
    ).to(device)
    with torch.no_grad():
        scores = model(**inputs).logits.squeeze(1)
    ranking[query] = [found[index] for index in scores.argsort(descending=True).tolist()]
Path("ranking.json").write_text(json.dumps(ranking))
