"""Models as C: compiled strictly, run under the sanitizers and on a Cortex-M, and held to their ONNX variants."""

import random
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import AWKWARD, program, slow_after
from scipy.special import softmax

import qresearch as qr
from qresearch.backends.c.constants import c_string
from qresearch.cli.main import main
from qresearch.data.task import texts_of

STRICT = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Wshadow", "-Werror"]
LABELS = ['say "hi" */ ??/\\', "naïve %s\n日本"]
# Each text gets a block of just its size, so that a read past its end is caught.
DRIVER = r"""
#include <stdio.h>
#include <stdlib.h>
#include "model.c"

int main(void) {
    for (int i = 0; i < MODEL_OUTPUTS; i++) fprintf(stderr, "%s|", model_labels[i]);
    for (;;) {
        char *texts[2] = {0, 0};
        size_t lengths[2] = {0, 0};
        float scores[MODEL_OUTPUTS];
        int second;
        for (int i = 0; i <= PAIRED; i++) {
            if (scanf("%zu:", lengths + i) != 1) return 0;
            if (fread(texts[i] = malloc(lengths[i]), 1, lengths[i], stdin) != lengths[i]) return 1;
        }
#if PAIRED
        printf("%d;", model_predict(texts[0], lengths[0], texts[1], lengths[1], scores));
#else
        printf("%d;", model_predict(texts[0], lengths[0], scores));
#endif
        for (int i = 0; i < MODEL_OUTPUTS; i++) printf("%.7g ", scores[i]);
        printf(";");
        Row row = {.texts = {{(uint8_t *)texts[0], lengths[0], 0, 0}, {(uint8_t *)texts[1], lengths[1], 0, 0}}};
        plan_row(&row);
        for (size_t window = 0; window < row.windows; window++)
            for (int i = 0, count = read_window(&row, window, &second); i < count; i++) printf("%d ", window_ids[i]);
        printf("\n");
        free(texts[0]);
        free(texts[1]);
    }
}
"""


def answers_in_c(run, variant, rows, checks=("-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")):
    """The labels' names, and for each row its class, scores and token ids."""
    (folder := Path(variant)).mkdir()
    qr.export(run, folder / "model.c", variant)
    (folder / "main.c").write_text(DRIVER)
    subprocess.run([program("cc"), *STRICT, *checks, "main.c", "-o", "main"], cwd=folder, check=True)
    fed = b"".join(b"%d:%s" % (len(text), text) for row in rows for text in row)
    done = subprocess.run([folder / "main"], input=fed, capture_output=True, env={"ASAN_OPTIONS": "detect_leaks=0"})
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    classes, scores, ids = zip(*(line.split(";") for line in done.stdout.decode().splitlines()), strict=True)
    scores, ids = np.array([row.split() for row in scores], float), [list(map(int, row.split())) for row in ids]
    return done.stderr.decode().split("|")[:-1], np.array(classes, int), scores, ids


def task_of(kind):
    chance, words = random.Random(0), ["the", "was", "café", "мир", "cat!", "42"]
    texts = [" ".join([*chance.choices(words, k=chance.randint(0, 6)), ("bad", "good")[at % 2]]) for at in range(120)]
    labels = [at % 2 * 3.5 + at / 100 if kind == "scores" else LABELS[at % 2] for at in range(120)]
    return pd.DataFrame({"text": texts, "label": labels} | ({"text_pair": texts[::-1]} if kind == "pairs" else {}))


CASES = [
    ("embbert-nano", "texts", {"dimensions": "expansion=2"}),
    ("static-conv", "texts", {"teacher": True, "dimensions": "embedding_size=24,hidden_size=17"}),
    ("static-conv", "pairs", {}),
    ("static-lstm", "texts", {"dimensions": "embedding_size=24,hidden_size=17"}),
    ("static-lstm", "pairs", {}),
    ("static", "pairs", {"teacher": True}),
    ("static", "scores", {}),
    ("nano-embedder", "texts", {"long_texts": "truncate"}),
    ("nano-embedder-conv", "pairs", {}),
    ("embbert-nano", "pairs", {"input_scales": "per_token", "sparsity": 0.9, "pruning": "magnitude"}),
    ("small-bert", "pairs", {}),
    ("small-bert", "texts", {"input_scales": "per_token", "keep_sensitive": 2}),
]


@pytest.mark.parametrize("case", slow_after(2, CASES), ids=lambda case: f"{case[0]}-{case[1]}")
def test_c_gives_the_tokens_and_the_scores_of_the_variant(toys, plain, case):
    (model, kind, more), given = case, plain | {"max_steps": 12, "max_length": 41, "selection_only": True}
    task = task_of(kind)
    more = more | ({"teacher": qr.run(task, model=toys(), **given).path} if "teacher" in more else {})
    run = qr.run(task, model=model, **given | more | {"quantize": "int8,int4", "calibration_rows": 32})
    texts = [*AWKWARD, *(text.encode() for text in task.text[:20])]
    rows = [(text,) for text in texts]
    if kind == "pairs":
        rows = [
            *zip(texts, texts[::-1], strict=True),
            *((a, b) for a in AWKWARD[6:10] + [b""] for b in AWKWARD[6:10] + [b""]),
        ]
    decoded = [tuple(text.decode(errors="replace") for text in row) for row in rows]
    for variant in ("int8", "int4"):
        names, classes, scores, ids = answers_in_c(run, variant, rows)
        predictor = qr.load(run, variant)
        inputs, windows = (
            decoded if kind == "pairs" else [text for (text,) in decoded],
            predictor.served.about.get("windows"),
        )
        read = [predictor.served.tokenizer.sequences([row], 41, windows and windows["length"]) for row in inputs]
        assert ids == [sum(row.ids, []) for row in read]
        expected = predictor.outputs(inputs)
        if kind != "scores":
            assert names == predictor.labels and "*/" in "".join(names) and (classes == scores.argmax(1)).all()
            expected = softmax(expected, axis=1)
        gaps = np.abs(scores - expected) / np.ptp(expected[:, 0])
        assert np.median(gaps) < 0.005 and gaps.max() < 0.05, variant


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    given = {"model": "embbert-nano", "max_steps": 20, "sparsity_curve": [], "calibration_rows": 16}
    return qr.run(task_of("texts"), **given, out=tmp_path_factory.mktemp("runs") / "small")


def test_what_has_no_c_form_is_refused_and_nothing_is_overwritten(dense, small, capsys):
    with pytest.raises(qr.InputError, match="no C form.*'embbert'.*'static-conv'"):
        qr.export(dense, "model.c")
    with pytest.raises(qr.InputError, match="integer weights of int8 or int4"):
        qr.export(small, "model.c", "dense")
    Path("model.h").write_text("mine")
    with pytest.raises(qr.InputError, match="model.h exists already"):
        qr.export(small, "model.c")
    assert [file.read_text() for file in Path().iterdir()] == ["mine"]
    assert main(["export", str(small.path), "new/my-moods.c"]) == 0 and "my-moods.c" in capsys.readouterr().out
    assert "int my_moods_predict(" in Path("new/my-moods.h").read_text()


@pytest.mark.slow
def test_c_gives_the_variants_label_on_real_rows(real_data):
    run = qr.run("nlu", data=real_data, model="embbert-nano", max_steps=200, sparsity_curve=[], calibration_rows=64)
    texts = [text for (text,) in texts_of(qr.load_task("nlu", data=real_data).splits["test"])]
    classes = answers_in_c(run, "int8", [(text.encode(),) for text in texts], ["-O2"])[1]
    assert len(set(classes)) > 10 and np.mean(classes == qr.load(run, "int8").outputs(texts).argmax(1)) >= 0.995


BOARD = r"""
#include "model.h"

/* The compiler may call these two for a loop or an initializer, in any C program. */
void *memset(void *to, int value, size_t count) {
    for (volatile char *at = to; count--;) *at++ = (char)value;
    return to;
}

void *memmove(void *to, const void *from, size_t count) {
    for (size_t i = 0; i < count; i++) {
        size_t at = to < from ? i : count - 1 - i;
        ((volatile char *)to)[at] = ((const char *)from)[at];
    }
    return to;
}

static void host(int call, const void *argument) {
    register int r0 __asm__("r0") = call;
    register const void *r1 __asm__("r1") = argument;
    __asm__ volatile("bkpt 0xAB" : "+r"(r0) : "r"(r1) : "memory");
}

#define ANSWER(text) host(4, model_labels[model_predict(text, sizeof text - 1, scores)]), host(4, "|");

void reset(void) {
    float scores[MODEL_OUTPUTS];
    ANSWERS
    host(0x18, (const void *)0x20026);
}

__attribute__((section(".vectors"), used)) static void (*const vectors[])(void) = {(void (*)(void))0x20100000, reset};
"""
MEMORY = "SECTIONS { .text 0 : { KEEP(*(.vectors)) *(.text*) *(.rodata*) } .bss 0x20000000 : { *(.bss*) } }"


@pytest.mark.slow
def test_it_runs_on_a_cortex_m4_with_no_library(small):
    texts = ["the cat was good", "мир bad", "good", "42 was bad"]
    qr.export(small, "model.c")
    Path("board.c").write_text(BOARD.replace("ANSWERS", " ".join(f"ANSWER({c_string(text)})" for text in texts)))
    Path("board.ld").write_text(MEMORY)
    flags = "-mcpu=cortex-m4 -mthumb -Os -ffreestanding -nostdlib -T board.ld model.c board.c -lgcc -o board.elf"
    subprocess.run([program("arm-none-eabi-gcc"), *STRICT, *flags.split()], check=True)
    flags = "-machine mps2-an386 -nic none -display none -monitor none -serial none -semihosting -kernel board.elf"
    said = subprocess.run(
        [program("qemu-system-arm"), *flags.split()], capture_output=True, timeout=60, check=True
    ).stderr.decode()
    expected = qr.load(small, "int8").predict(texts)
    assert said.endswith("|".join(expected) + "|") and len(set(expected)) == 2
    flash, data, ram = map(int, subprocess.check_output(["arm-none-eabi-size", "board.elf"], text=True).split()[6:9])
    assert data == 0 and flash + ram < 330_000
