"""Random preference data, and each objective as its paper defines it, on transformers."""

import random

import torch
from safetensors.torch import load_file, save_file

from pulse_train.data.dataset.preference_example import is_rejected
from tests.support.models import make_model
from tests.support.tokenizers import WORDS


def random_pairs(count, seed=0):
    """Some prompts are long enough to be shared, and some pairs are longer than a sequence."""
    rng = random.Random(seed)

    def words(most):
        return " ".join(rng.choices(WORDS, k=rng.randint(1, most)))

    return [
        {"prompt": words(14), "chosen": f"a {words(9)}", "rejected": f"I {words(9)}"}
        for _ in range(count)
    ]


def make_other_model(folder, variant="llama3"):
    """Near `make_model`'s, but surer of itself. So KTO's reference point is above 0."""
    file = make_model(folder, variant) / "model.safetensors"
    generator, weights = torch.Generator().manual_seed(1), load_file(file)
    for weight in weights.values():
        weight += 0.002 * torch.randn(weight.shape, generator=generator)
    weights["model.norm.weight"] *= 1.05
    save_file(weights, file)
    return folder


def log_probs_of(model, sample):
    ids, trained = torch.from_numpy(sample.ids), torch.from_numpy(sample.trained)
    return model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[trained[1:], 0]


def log_ratio(model, reference, sample):
    return log_probs_of(model, sample).sum() - log_probs_of(reference, sample).sum().detach()


def reference_point(model, reference, examples):
    ratios = [log_ratio(model, reference, each.mismatched.samples[0]) for each in examples]
    return torch.stack(ratios).mean().clamp(min=0).detach()


def by_definition(model, reference, examples, objective, beta, **settings):
    """Return the mean loss, and each example's margin of rewards."""
    sigmoid, losses, margins = torch.sigmoid, [], []
    point = reference_point(model, reference, examples) if objective == "kto" else None
    smoothing = settings.get("label_smoothing", 0)
    for example in examples:
        means = [log_probs_of(model, sample).mean() for sample in example.samples]
        if objective in ("dpo", "ipo", "kto"):
            ratios = [log_ratio(model, reference, sample) for sample in example.samples]
        if objective == "dpo":
            margin = beta * (ratios[0] - ratios[1])
            loss = -(1 - smoothing) * sigmoid(margin).log() - smoothing * sigmoid(-margin).log()
        elif objective == "ipo":
            if not settings.get("sum_log_probs"):
                lengths = [sample.trained[1:].sum() for sample in example.samples]
                ratios = [ratio / length for ratio, length in zip(ratios, lengths, strict=True)]
            margin = beta * (ratios[0] - ratios[1])
            loss = (ratios[0] - ratios[1] - 1 / (2 * beta)) ** 2
        elif objective == "simpo":
            margin = beta * (means[0] - means[1])
            right = sigmoid(margin - settings["simpo_gamma"])
            loss = -(1 - smoothing) * right.log() - smoothing * (1 - right).log()
        elif objective == "orpo":
            margin = beta * (means[0] - means[1])
            odds = [mean.exp() / (1 - mean.exp()) for mean in means]
            loss = -beta * sigmoid((odds[0] / odds[1]).log()).log()
        elif is_rejected(example.samples[0]):
            margin = beta * (point - ratios[0])
            loss = settings["undesirable_weight"] * (1 - sigmoid(margin))
        else:
            margin = beta * (ratios[0] - point)
            loss = settings["desirable_weight"] * (1 - sigmoid(margin))
        if not is_rejected(example.samples[0]):
            loss = loss - settings.get("sft_weight", objective == "orpo") * means[0]
        losses.append(loss)
        margins.append(margin.detach())
    return torch.stack(losses).mean(), torch.stack(margins)
