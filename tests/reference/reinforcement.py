"""RLOO, GRPO and DPO by TRL and PPO and distillation in plain PyTorch, on the Rust test's batch."""

import json
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from datasets import Dataset
from peft import LoraConfig, PeftModel, set_peft_model_state_dict
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, TokenizersBackend
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer

TEMPERATURE, KL, LR, MAX_NORM = 0.8, 0.05, 5e-3, 0.5

request = json.loads(sys.argv[1])
batch = request["batch"]
folder = Path(batch["folder"])
pairs = list(zip(batch["prompts"], batch["completions"], strict=True))


def base():
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def trainable(model):
    return [weight for weight in model.parameters() if weight.requires_grad]


def log_probs(model):
    rows = []
    for prompt, completion in pairs:
        logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
        rows.append(
            -F.cross_entropy(logits / TEMPERATURE, torch.tensor(completion), reduction="none")
        )
    return torch.cat(rows)


COMMON = {
    "output_dir": folder / "trl",
    "use_cpu": True,
    "bf16": False,
    "gradient_checkpointing": False,
    "report_to": "none",
    "per_device_train_batch_size": 8,
}
SAMPLING = COMMON | {"num_generations": 4, "temperature": TEMPERATURE, "beta": KL}
ROWS = [{"prompt": "a", "chosen": "b", "rejected": "c"}] * 8


class FixedRloo(RLOOTrainer):
    def _tokenize_prompts(self, prompts):
        return batch["prompts"], None, {}

    def _generate_single_turn(self, *_):
        return batch["completions"]


class FixedGrpo(GRPOTrainer):
    _tokenize_prompts = FixedRloo._tokenize_prompts

    def _generate_single_turn(self, *_):
        return batch["completions"], None, None


def adapted(kind, **arguments):
    """A trainer whose policy has the test's adapter, and whose reference has none."""
    lora = LoraConfig.from_pretrained(folder / "adapter")
    lora.inference_mode = False
    trainer = kind(
        base(),
        train_dataset=Dataset.from_list(ROWS),
        processing_class=TokenizersBackend.from_pretrained(folder),
        peft_config=lora,
        **arguments,
    )
    model = trainer.model.train()
    set_peft_model_state_dict(model, load_file(folder / "adapter/adapter_model.safetensors"))
    return trainer, model


def optimise(trainer, inputs, updates):
    """The mean loss and gradient norm."""
    weights, figures = trainable(trainer.model), []
    optimiser = torch.optim.AdamW(weights, lr=LR)
    for _ in range(updates):
        loss = trainer.compute_loss(trainer.model, inputs)
        loss.backward()
        figures.append([loss.item(), torch.nn.utils.clip_grad_norm_(weights, MAX_NORM).item()])
        optimiser.step()
        optimiser.zero_grad()
    return torch.tensor(figures).mean(0).tolist()


def scores(**_):
    return batch["scores"]


def rloo():
    trainer, model = adapted(FixedRloo, reward_funcs=scores, args=RLOOConfig(**SAMPLING))
    inputs = trainer._generate_and_score_completions(ROWS)
    moved = inputs | {"old_logps": inputs["old_logps"] - torch.tensor(request["log_ratios"])}
    loss = trainer.compute_loss(model, moved).item()
    _, norm = optimise(trainer, inputs, 1)
    return {
        "advantages": inputs["advantages"].tolist(),
        "figures": [loss, norm],
        "log_probs": log_probs(model).tolist(),
    }


def grpo():
    config = GRPOConfig(**SAMPLING | request["config"], num_iterations=3)
    trainer, model = adapted(FixedGrpo, reward_funcs=scores, args=config)
    trainer.current_gradient_accumulation_steps = 1
    inputs = trainer._generate_and_score_completions(ROWS)
    return {
        "advantages": inputs["advantages"].tolist(),
        "figures": optimise(trainer, inputs, 3),
        "log_probs": log_probs(model).tolist(),
    }


def dpo():
    trainer, model = adapted(DPOTrainer, args=DPOConfig(**COMMON, beta=0.1))
    rows = [
        {"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": rejected}
        for (prompt, chosen), (_, rejected) in zip(pairs[::2], pairs[1::2], strict=True)
    ]
    return {
        "figures": optimise(trainer, trainer.data_collator(rows), 1),
        "log_probs": log_probs(model).tolist(),
    }


def discounted(deltas):
    return torch.stack(
        [
            (deltas[start:] * 0.95 ** torch.arange(len(deltas) - start)).sum()
            for start in range(len(deltas))
        ]
    )


def ppo():
    policy, reference = (
        PeftModel.from_pretrained(base(), folder / "adapter", is_trainable=True),
        base(),
    )
    head = {
        name.removeprefix("head."): weight.requires_grad_()
        for name, weight in load_file(folder / "critic.weights").items()
    }

    def critic(states):
        normed = F.layer_norm(states, states.shape[-1:], head["norm.weight"], head["norm.bias"])
        hidden = F.linear(normed, head["0.weight"], head["0.bias"]).relu()
        return F.linear(hidden, head["1.weight"], head["1.bias"]).squeeze(1)

    with torch.no_grad():
        states = torch.cat(
            [
                reference.model(torch.tensor([p + c])).last_hidden_state[0, len(p) - 1 : -1]
                for p, c in pairs
            ]
        )
        old, old_values, lengths = (
            log_probs(policy),
            critic(states),
            [len(completion) for _, completion in pairs],
        )
        penalties = -KL * (old - log_probs(reference))
        estimates = []
        for rewards, values, score in zip(
            penalties.split(lengths), old_values.split(lengths), batch["scores"], strict=True
        ):
            rewards[-1] += score
            estimates.append(discounted(rewards + F.pad(values[1:], (0, 1)) - values))
        advantages = torch.cat(estimates)
        returns = advantages + old_values
        advantages = (advantages - advantages.mean()) / advantages.std()

    groups = [
        {"params": weight, "lr": 1e-2, "weight_decay": 0.01 * (weight.dim() > 1)}
        for weight in head.values()
    ]
    optimiser, figures = torch.optim.AdamW([{"params": trainable(policy)}, *groups], lr=LR), []
    for _ in range(3):
        ratio, values = (log_probs(policy) - old).exp(), critic(states)
        free, held = -advantages * ratio, -advantages * ratio.clamp(0.8, 1.2)
        policy_loss = torch.max(free, held).mean()
        near = values.clamp(old_values - 0.2, old_values + 0.2)
        value_loss = 0.5 * torch.max((values - returns) ** 2, (near - returns) ** 2).mean()
        (policy_loss + 0.1 * value_loss).backward()
        norm = torch.nn.utils.clip_grad_norm_(trainable(policy), MAX_NORM)
        torch.nn.utils.clip_grad_norm_(head.values(), MAX_NORM)
        optimiser.step()
        optimiser.zero_grad()
        figures.append(
            [
                policy_loss.item(),
                value_loss.item(),
                (held > free).float().mean().item(),
                norm.item(),
            ]
        )
    means = torch.tensor(figures).mean(0).tolist()
    return {
        "advantages": advantages.tolist(),
        "figures": means,
        "log_probs": log_probs(policy).tolist(),
    }


def distill():
    temperature = 2.0
    student = PeftModel.from_pretrained(base(), folder / "adapter", is_trainable=True)
    teacher = AutoModelForCausalLM.from_pretrained(request["teacher"], dtype=torch.float32)

    def log_softmax(model):
        rows = [
            model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
            for prompt, completion in pairs
        ]
        return (torch.cat(rows) / temperature).log_softmax(1)

    divergence = F.kl_div(
        log_softmax(student), log_softmax(teacher).detach(), reduction="batchmean", log_target=True
    )
    loss = temperature**2 * divergence
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(trainable(student), MAX_NORM)
    torch.optim.AdamW(trainable(student), lr=LR, weight_decay=0.01).step()
    return {"figures": [loss.item(), norm.item()], "log_probs": log_probs(student).tolist()}


jobs = {"rloo": rloo, "grpo": grpo, "dpo": dpo, "ppo": ppo, "distill": distill}
print(json.dumps(jobs[request["job"]]()))
