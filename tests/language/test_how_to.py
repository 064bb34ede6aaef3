"""The how-tos for a language model, run as printed. A folder with the model's name holds a tiny one."""

from pathlib import Path

import pandas as pd
from instructions import SWAPPED, exchanges, learned_model, tokenizer, word_counts
from manual import listings
from peft import AutoPeftModelForCausalLM

import fastai_dynsample as dyn


def test_it_cleans_mixes_and_tunes(monkeypatch, tmp_path):
    for part in learned_model(), tokenizer():
        part.save_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    rows = pd.DataFrame([*exchanges(), exchanges()[1]], columns=["instruction", "response"])
    rows = rows.assign(context="", category=["rare" if row % 10 == 9 else "usual" for row in rows.index])
    rows.to_json("instructions.jsonl", orient="records", lines=True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)  # Else it reports the use of its JSON loader
    audit_data = dyn.audit_data
    monkeypatch.setattr(dyn, "audit_data", lambda data: audit_data(data, features=word_counts))
    script = "\n".join(listings("howto/instructions")).replace('("tuned",', '("tuned", use_cpu=True, bf16=False,')
    exec(script, scope := {})

    clean, trainer = scope["clean"], scope["trainer"]
    kept = [prompt for part in clean.values() for prompt in part["instruction"]]
    assert set(kept) < set(rows.instruction) and len(set(kept)) == len(kept)
    assert set(rows.instruction.drop(SWAPPED)) <= set(kept)
    seen = pd.Series(trainer.stats.seen).groupby(list(clean["train"]["category"])).sum()
    assert abs(seen["rare"] - seen["usual"]) <= 1
    assert {"samples", "loss/rare", "loss/usual"} <= set(trainer.state.log_history[0])
    assert AutoPeftModelForCausalLM.from_pretrained("tuned").peft_config


def test_it_streams_files_and_logs_each_source(monkeypatch, tmp_path):
    for part in learned_model(), tokenizer():
        part.save_pretrained("distilbert/distilgpt2")
    for name, times in ("chat", 1), ("maths", 2):
        Path(name).mkdir()
        rows = pd.DataFrame({"text": [" ".join(exchange * times) for exchange in exchanges()]})
        rows.to_json(f"{name}/part.jsonl", orient="records", lines=True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    (script,) = listings("howto/streams")
    exec(script.replace("max_steps=1000,", "max_steps=10, use_cpu=True, bf16=False,"), scope := {})
    log = scope["trainer"].state.log_history[0]
    assert log["samples"] == 80 and {"loss/chat", "loss/maths", "restarts/chat"} <= set(log)
