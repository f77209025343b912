"""What each process does in `test_scale.py`: the runs in the JSON of its argument, noting its masks and its writes."""

import json
import os
import sys

import torch

import qresearch as qr
from qresearch.models import networks
from qresearch.training import trainer
from qresearch.training.plugin import Pruner

RANK, writes, masks = os.environ["RANK"], [], []


def noting_writes(event, arguments):
    if event == "open" and "ranks" in str(arguments[0]) and arguments[2] & (os.O_WRONLY | os.O_RDWR):
        writes.append(str(arguments[0]))


def interrupt(self, args, state, control, **_):
    if state.global_step == 11 and not os.path.exists(f"stopped-{RANK}") and "gradual" in args.output_dir:
        open(f"stopped-{RANK}", "w").close()
        raise KeyboardInterrupt


sys.addaudithook(noting_writes)
networks._WINDOW_TOKENS = 8  # So that a backward pass reaches each parameter several times.
trainer.part_size = lambda config: 30  # So that the processes differ in their counts of micro-batches.
Pruner.on_train_end = lambda self, *_, **__: masks.append(self.masks)
Pruner.on_step_begin = interrupt
for name, parameters in json.loads(sys.argv[1]).items():
    try:
        qr.run(**parameters, out=f"ranks/{name}").report().save()
    except KeyboardInterrupt:
        qr.run(**parameters, out=f"ranks/{name}")
torch.save({"masks": masks, "writes": writes}, f"seen-{RANK}.pt")
