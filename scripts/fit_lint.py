"""Fits the classifiers of `rig lint`, and writes rig/lint/weights.json.

    python scripts/fit_lint.py

Trains on scripts/lint_training and the tuning set of scripts/lint_plants, all model-written, and prints each
classifier's cross-validated true and false positive rates.
"""

import json
import re
from pathlib import Path

import numpy as np
import yaml
from scipy.special import expit

from rig.lint import classifiers
from rig.lint.classifiers import WEIGHTS_PATH
from rig.lint.parser import parse_sentences

SCRIPT_DIRECTORY = Path(__file__).parent
FOLDS = 5
FOLD_BLOCK_SIZE = 20
"""Consecutive examples often share a sentence, so each block of this size goes in one fold."""
PENALTIES = {"vague": 0.3, "key": 0.3, "conflict": 1.5, "repeat": 1.5}


def read_training_file(name):
    return (SCRIPT_DIRECTORY / "lint_training" / f"{name}.txt").read_text("utf-8")


def read_without_comments(name):
    return re.sub(r"(?m)^#.*\n", "", read_training_file(name))


def create_pair(first, second):
    sentences = [parse_sentences(text)[0] for text in (first, second)]
    first_vector, second_vector = classifiers.compute_topic_vectors(sentences)
    return classifiers.SentencePair(*sentences, float(first_vector @ second_vector))


def create_both_pairs(first, second):
    return [create_pair(first, second), create_pair(second, first)]


def exclude_sentences(sentences, chosen):
    """Remove `chosen` from `sentences`: a sentence from a pair may also be a positive example."""
    texts = {sentence.text for sentence in chosen}
    return [sentence for sentence in sentences if sentence.text not in texts]


def load_examples():
    """Return the positive and negative examples (sentences or pairs) for each classifier."""
    tuning_set = yaml.safe_load((SCRIPT_DIRECTORY / "lint_plants" / "tuning.yaml").read_text("utf-8"))
    sections = re.findall(r"\[(\w+)\]\n([^\[]+)", read_without_comments("pairs"))
    texts = {name: [line.split(" | ") for line in lines.splitlines()] for name, lines in sections}
    conflict = [create_pair(*example) for example in texts["conflict"] + tuning_set["conflict"]]
    repeat = [create_pair(*example) for example in texts["repeat"] + tuning_set["repetition"]]
    neither = [create_pair(*example) for example in texts["neither"]]
    ordinary = [parse_sentences(example)[0] for example in tuning_set["harmless"]]
    ordinary += [example for pair in conflict + repeat + neither for example in pair[:2]]
    for prompt in map(parse_sentences, read_without_comments("ordinary").split("\n\n")):
        ordinary += prompt
        neither += classifiers.find_semantic_pairs(prompt, classifiers.compute_topic_vectors(prompt))
    for line in read_without_comments("variants").splitlines():
        rule, same, contrary, unrelated = line.split(" | ")
        conflict += create_both_pairs(rule, contrary) + create_both_pairs(same, contrary)
        repeat += create_both_pairs(rule, same)
        neither += create_both_pairs(rule, unrelated) + create_both_pairs(same, unrelated)
    sound = []
    for prompt in map(parse_sentences, read_training_file("sound").partition("\n")[2].split("\n---\n")):
        sound += prompt
        neither += classifiers.find_semantic_pairs(prompt, classifiers.compute_topic_vectors(prompt))
    vague, key = (
        [
            parse_sentences(example)[0]
            for example in read_without_comments(name).splitlines() + tuning_set[axis]
        ]
        for name, axis in (("vague", "ambiguity"), ("key", "dilution"))
    )
    return {
        "vague": (vague, exclude_sentences(ordinary + key + sound, vague)),
        "key": (key, exclude_sentences(ordinary + vague, key)),
        "conflict": (conflict, neither + repeat),
        "repeat": (repeat, neither + conflict),
    }


def build_feature_matrix(positives, negatives):
    """Return the feature matrix, whose last column is the bias, and the labels."""
    are_pairs = isinstance(positives[0], classifiers.SentencePair)
    rows = (
        classifiers.extract_pair_features(positives + negatives)
        if are_pairs
        else list(map(classifiers.extract_sentence_features, positives + negatives))
    )
    return np.c_[rows, np.ones(len(rows))], np.arange(len(rows)) < len(positives)


def fit_weights(rows, labels, penalty):
    """Fit by Newton's method, with an L2 penalty and balanced class weights."""
    sample_weights = 0.5 / np.where(labels, labels.mean(), 1 - labels.mean())
    weights = np.zeros(rows.shape[1])
    for _ in range(7):
        probabilities = expit(rows @ weights)
        gradient = rows.T @ (sample_weights * (probabilities - labels)) + penalty * weights
        hessian = (rows.T * (sample_weights * probabilities * (1 - probabilities))) @ rows + penalty * np.eye(
            len(weights)
        )
        weights -= np.linalg.solve(hessian, gradient)
    return weights


def cross_validate(rows, labels, penalty):
    folds, log_odds = np.arange(len(rows)) // FOLD_BLOCK_SIZE % FOLDS, np.zeros(len(rows))
    for fold in range(FOLDS):
        log_odds[folds == fold] = rows[folds == fold] @ fit_weights(
            rows[folds != fold], labels[folds != fold], penalty
        )
    return log_odds


def main():
    lines = []
    for classifier, (positives, negatives) in load_examples().items():
        rows, labels = build_feature_matrix(positives, negatives)
        log_odds = cross_validate(rows, labels, PENALTIES[classifier])
        rates = (
            f"over {threshold}: "
            f"{np.mean(log_odds[labels] > threshold):.0%} and {np.mean(log_odds[~labels] > threshold):.1%}"
            for threshold in (0, 0.5, 1, 1.5)
        )
        print(f"{classifier}, {len(positives)} yes and {len(negatives)} no. Log odds", "; ".join(rates))
        weights = fit_weights(rows, labels, PENALTIES[classifier])
        lines.append(f'"{classifier}": {json.dumps(weights.round(3).tolist())}')
    WEIGHTS_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")


if __name__ == "__main__":
    main()
