"""Trains a patched one-layer Llama on 1000 different lengths, and prints the process's memory after every 100."""

import json
import random
from pathlib import Path

import jax
import psutil
import torch

from tests.interop.models import patched_copy, tiny

if __name__ == "__main__":
    model, lengths = patched_copy(tiny(num_hidden_layers=1))[0], random.Random(0).sample(range(65, 1153), 1000)
    torch.set_num_threads(1)
    for step, length in enumerate(lengths, 1):
        ids = torch.randint(61, (1, length))
        model(ids, labels=ids).loss.backward()
        if step % 100 == 0:
            reading = {
                "steps": step,
                "programs": len(jax.devices()[0].client.live_executables()),
                "maps": len(Path("/proc/self/maps").read_text().splitlines()),
                "MiB": psutil.Process().memory_info().rss >> 20,
            }
            print(json.dumps(reading), flush=True)
