"""Injects defects into real prompts, and measures how many `rig lint` detects without a judge.

    python scripts/bench_lint.py plants PROMPTS [--set NAME] [--places 4] [--verbose]
    python scripts/bench_lint.py marks PROMPTS [--set NAME]
    python scripts/bench_lint.py sound PROMPTS --set natural
    python scripts/bench_lint.py speed PROMPTS [--words 3000]

PROMPTS is a directory with the files that the set in scripts/lint_plants names. A defect is inserted at a
seeded offset, on a new line or at the end of a line; a buried rule goes in the middle third. It is found if
its axis rises, and covered if new highlights on that axis span 80% of each inserted sentence.
The classifiers were fitted on the tuning set, so use another set to evaluate them.
"""

import argparse
import random
import re
import time
from collections import Counter
from pathlib import Path

import yaml

from rig.lint.linter import lint_text
from rig.record.judgement import AXES, LEVELS

LOCAL_LEVELS = LEVELS[:3]


def find_insertion_offsets(prompt, axis):
    """Return the offsets of line ends that close a sentence or list item, before any examples."""
    body = re.split(r"(?im)^#+ examples?\b", prompt)[0]
    ends = [
        match.end() for match in re.finditer(r"(?m)^(?:[^#\n].*[.!?]|\s*- .*[^:\n](?=\n *(?:-|\n)))$", body)
    ]
    if axis == "dilution":
        return [offset for offset in ends if 1 / 3 <= offset / len(prompt) <= 2 / 3]
    return ends


def inject_defect(prompt, sentences, axis, rng):
    """Return the modified prompt and the spans of the inserted sentences."""
    offsets = find_insertion_offsets(prompt, axis)
    chosen = (
        rng.sample(offsets, len(sentences)) if len(offsets) >= len(sentences) else offsets * len(sentences)
    )
    for offset, sentence in sorted(zip(chosen, sentences, strict=True), reverse=True):
        line = prompt[:offset].rpartition("\n")[2]
        is_appended = line.endswith(".") and rng.random() < 0.5
        separator = " " if is_appended else "\n- " if line.lstrip().startswith("- ") else "\n\n"
        prompt = prompt[:offset] + separator + sentence + prompt[offset:]
    return prompt, [range(offset := prompt.index(inserted), offset + len(inserted)) for inserted in sentences]


def filter_highlights(lint, axis, level):
    return [
        highlight
        for highlight in lint.highlights
        if highlight.axis == axis and highlight.level in LOCAL_LEVELS[: LOCAL_LEVELS.index(level) + 1]
    ]


def has_score_increase(before, after, axis, level):
    """Compare total weights: levels are cumulative, and a score is monotonic in the weight."""
    old, new = (
        sum(highlight.weight for highlight in filter_highlights(lint, axis, level))
        for lint in (before, after)
    )
    return new > old + 0.05


def covers_spans(before, after, axis, level, spans):
    old = {highlight.text for highlight in filter_highlights(before, axis, level) if not highlight.other}
    passages = [
        part
        for highlight in filter_highlights(after, axis, level)
        if highlight.text not in old
        for part in (highlight, highlight.other)
    ]
    covered_offsets = {
        offset for passage in passages if passage for offset in range(passage.start, passage.end)
    }
    return all(len(covered_offsets.intersection(span)) >= 0.8 * len(span) for span in spans)


def measure_detection(prompts, dataset, options):
    baselines = {name: lint_text(text) for name, text in prompts.items()}
    counts = Counter()
    axes = [axis for axis in AXES if axis in dataset]
    for kind in (*axes, "harmless"):
        names = [name for name in prompts if find_insertion_offsets(prompts[name], kind)]
        for index, defect in enumerate(dataset[kind]):
            sentences = defect if isinstance(defect, list) else [defect]
            for repeat in range(options.places):
                name = names[(index * options.places + repeat) % len(names)]
                text, spans = inject_defect(
                    prompts[name], sentences, kind, random.Random(f"{kind}/{index}/{repeat}")
                )
                before, after = baselines[name], lint_text(text)
                counts[kind] += 1
                for level in LOCAL_LEVELS:
                    risen = [axis for axis in AXES if has_score_increase(before, after, axis, level)]
                    is_found = bool(risen) if kind == "harmless" else kind in risen
                    counts[kind, level, "rises"] += is_found
                    counts[kind, level, "covers"] += covers_spans(before, after, kind, level, spans)
                if options.verbose and is_found == (kind == "harmless"):
                    print(f"  {kind}, {name}, rose {risen}: {defect}")
    print(f"{'rises / covered':16}{'cases':>6}" + "".join(f"{level:>16}" for level in LOCAL_LEVELS))
    for name, kinds in (*((axis, [axis]) for axis in axes), ("all", axes), ("harmless", ["harmless"])):
        cases = sum(counts[kind] for kind in kinds)
        measures = ("rises",) if name == "harmless" else ("rises", "covers")
        cells = (
            " / ".join(
                f"{sum(counts[kind, level, measure] for kind in kinds) / cases:.1%}" for measure in measures
            )
            for level in LOCAL_LEVELS
        )
        print(f"{name:16}{cases:6}" + "".join(f"{cell:>16}" for cell in cells))


def print_highlights(prompts, _dataset, _options):
    for name, text in prompts.items():
        lint = lint_text(text)
        print(name, lint.axes, "missing:", [rule.kind for rule in lint.missing])
        for highlight in lint.highlights:
            quotes = (" ".join(part.text.split())[:150] for part in (highlight, highlight.other) if part)
            print(f"  {highlight.kind} ({highlight.level}): {' <> '.join(quotes)}")


def measure_false_positives(_prompts, dataset, _options):
    lints = [lint_text(text) for text in dataset["sound"]]
    for highlight in (item for lint in lints for item in lint.highlights):
        print(
            f"  {highlight.kind} ({highlight.weight}):",
            " <> ".join(part.text for part in (highlight, highlight.other) if part),
        )
    low, clean = (
        sum(max(result.axes.values()) < 0.2 for result in lints),
        sum(not result.highlights for result in lints),
    )
    print(f"Of {len(lints)} sound prompts, {low} score under 0.2 on every axis, and {clean} have no mark.")


def measure_speed(prompts, _dataset, options):
    """The first pass loads the models. Result caches are cleared before each pass."""
    from rig.llm import local_models

    longest = sorted(prompts.values(), key=len, reverse=True)
    text = "".join(re.findall(r"\S+\s*", "\n".join(longest))[: options.words])
    for label, level in (
        ("with loading", "embeddings"),
        *(("loaded", local_level) for local_level in LOCAL_LEVELS),
    ):
        for cached_function in (local_models._embed_sentence, local_models.compute_surprisal):
            cached_function.cache_clear()
        local_models._entailment_cache.clear()
        wall, cpu = time.perf_counter(), time.process_time()
        lint_text(text, level=level)
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        timing = f"{wall * 1000:,.0f} ms, {cpu * 1000:,.0f} ms of CPU"
        print(f"{len(text.split()):,} words to {level}, {label}: {timing}")


def main():
    jobs = {
        "plants": measure_detection,
        "marks": print_highlights,
        "sound": measure_false_positives,
        "speed": measure_speed,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--set", default="tuning")
    parser.add_argument("--places", type=int, default=4, help="how many times each plant is tried")
    parser.add_argument("--words", type=int, default=3000)
    parser.add_argument("--verbose", action="store_true", help="list the misses")
    options = parser.parse_args()
    dataset = yaml.safe_load(
        (Path(__file__).with_name("lint_plants") / f"{options.set}.yaml").read_text("utf-8")
    )
    prompts = {name: (options.prompts / f"{name}.txt").read_text("utf-8") for name in dataset["prompts"]}
    jobs[options.job](prompts, dataset, options)


if __name__ == "__main__":
    main()
