"""The audit of an instruction set, through each trainer and in each form that its rows have."""

import json
from types import SimpleNamespace

import datasets
import numpy as np
import openpyxl
import peft
import pytest
import torch
import transformers as hf
import trl
from audited import keys_of
from instructions import (
    FILLER,
    SWAPPED,
    TEMPLATE,
    as_tokens,
    dataset,
    exchanges,
    learned_model,
    new_model,
    tokenizer,
    word_counts,
)
from language_models import Setup, flat
from scipy.special import expit
from sklearn.metrics import average_precision_score

import fastai_dynsample as dyn
from fastai_dynsample.audit.samples.exchanges import Exchanges
from fastai_dynsample.judging.swaps import chance_of_swaps

ROWS = exchanges()
KINDS = {"pairs": trl.DPOTrainer, "tokens": hf.Trainer, "two sides": hf.Seq2SeqTrainer}


def trainer_of(rows=ROWS, form="completion", policies=(), held_out=None, model=None, **options):
    """With `policies=None` it is the stock trainer."""
    setup = Setup(
        KINDS.get(form, trl.SFTTrainer),
        model or (lambda: learned_model(form == "two sides")),
        collator=lambda: hf.DataCollatorForSeq2Seq(tokenizer()),
    )
    if isinstance(held_out, list):
        held_out = dataset(held_out, form)
    given = {"processing_class": tokenizer(), "eval_dataset": held_out}
    return setup.trainer(policies, dataset(rows, form), given, **options)


def audit(trainer, **options):
    return dyn.audit_data(trainer, **{"quiet": True, "features": word_counts} | options)


def with_lora():
    return peft.get_peft_model(learned_model(), peft.LoraConfig(task_type="CAUSAL_LM", r=2))


CASES = {
    **{form: {"form": form} for form in ("completion", "messages", "turns", "pairs", "tokens", "two sides")},
    "stock": {"policies": None},
    "stock pairs": {"policies": None, "form": "pairs"},
    "stock messages": {"policies": None, "form": "messages"},
    "only the assistant's tokens": {"form": "messages", "assistant_only_loss": True},
    "the prompt trains too": {"completion_only_loss": False},
    "shuffled": {"shuffle_dataset": True},
    "packed": {"packing": True, "max_length": 64},
    "padding-free": {"padding_free": True, "max_length": None},
    "LoRA": {"model": with_lora},
}


@pytest.mark.parametrize("case", CASES)
def test_it_finds_swapped_answers_repeated_prompts_and_leaks(case):
    rows = [*ROWS, (ROWS[7][0], ROWS[37][1])]  # The same topic, so both answers fit
    found = audit(trainer_of(rows, held_out=[*exchanges(12, 1, []), ROWS[9]], **CASES[case]))
    swapped = {f"train/{row}" for row in SWAPPED}
    assert set() < set(keys_of(found, "wrong_label")) <= swapped == set(found.table.p_wrong.nlargest(6).index)
    assert found.table.duplicate_of.dropna().to_dict() == {"train/120": "train/7", "valid/12": "train/9"}
    assert keys_of(found, "leak") == ["valid/12"] and found.table.label.isna().all()
    assert "134 prompts and answers" in str(found)


def test_right_answers_are_not_flagged_and_nothing_is_changed():
    trainer = trainer_of(exchanges(swapped=[]))
    before, state = flat(trainer.model.train()), torch.get_rng_state()
    assert keys_of(audit(trainer, features=False), "wrong_label") == []
    assert torch.equal(flat(trainer.model), before) and torch.equal(torch.get_rng_state(), state)
    assert trainer.model.training


def test_after_the_one_epoch_it_still_finds_them():
    (trainer := trainer_of(policies=dyn.TrackSamples(), learning_rate=0.003)).train()
    assert keys_of(audit(trainer), "wrong_label") == SWAPPED


def test_a_model_that_knows_nothing_flags_nothing_and_says_so():
    found = audit(trainer_of(model=new_model), features=False)
    assert keys_of(found, "wrong_label") == [] and "The evidence is weak" in str(found)


@pytest.mark.parametrize("share", [0.0, 0.05, 0.3])
def test_the_chances_are_those_of_bayes_rule(share):
    rng = np.random.default_rng(0)
    is_wrong = rng.random(4000) < share
    real, made = rng.normal(3 * ~is_wrong)[:, None], rng.normal(size=(1000, 1))
    chances, skill = chance_of_swaps(real, made)
    with np.errstate(divide="ignore"):
        exact = expit(np.log(share / (1 - share)) + 4.5 - 3 * real[:, 0])
    assert np.abs(chances - exact).mean() < 0.02 and skill == pytest.approx(0.983 - 0.483 * share, abs=0.02)
    assert not share or average_precision_score(is_wrong, chances) == pytest.approx(
        average_precision_score(is_wrong, exact)
    )


def test_other_questions_about_one_passage_are_no_repeats():
    passage = " ".join(np.random.default_rng(0).choice(FILLER, 80))
    asked = [(f"Tell of {passage} {ROWS[row][0].split()[-1]}", ROWS[row][1]) for row in (0, 1)]
    reworded = asked[0][0].replace("Tell of", "Tell of ba"), asked[0][1]
    found = audit(trainer_of([*ROWS, *asked, reworded]), checks="duplicates")
    assert found.table.duplicate_of.dropna().to_dict() == {122: 120}


def test_a_row_with_no_answer_is_reported_and_rows_that_trl_drops_keep_the_others_numbers():
    rows = [(" ".join(FILLER), "antx"), (ROWS[1][0], ""), *ROWS[2:]]
    found = audit(trainer_of(rows, max_length=20))
    assert keys_of(found, "wrong_label") == SWAPPED and 0 not in found.table.index
    assert found.problems.to_dict() == {1: "it has no answer"} and "1 rows are left out" in str(found)


@pytest.mark.parametrize(
    "options",
    [
        {"packing": True, "max_length": 64},
        {"shuffle_dataset": True},
        {"eval_packing": True, "held_out": ROWS[:9]},
        {"eval_packing": True, "held_out": ROWS[:9], "packing_strategy": "wrapped"},
    ],
)
def test_a_stock_trainer_that_has_lost_the_rows_is_refused(options):
    with pytest.raises(ValueError, match=r"with_sampling\(SFTTrainer\)"):
        audit(trainer_of(policies=None, **options))


def test_too_few_rows_are_not_judged():
    found = audit(trainer_of(ROWS[:5]))
    assert found.table.p_wrong.isna().all() and "The answers were not judged" in str(found)


@pytest.mark.parametrize("policies", [None, ()], ids=["stock", "with_sampling"])
def test_plain_text_is_ranked_by_its_tokens(policies):
    found = audit(trainer_of(form="text", policies=policies))
    assert found.table.p_wrong.notna().all() and "120 texts" in str(found) and "No prompts were found" in str(found)
    assert all(label in f"{prompt} {answer} <eos>" for label, (prompt, answer) in zip(found.table.label, ROWS))


@pytest.mark.parametrize("case", ["completion", "messages", "pairs", "stock", "stock pairs", "packed"])
def test_apply_and_use_audit_leave_out_the_users_rows(case):
    form = CASES[case].get("form", "completion")
    found = audit(trainer_of(**CASES[case]))
    found.decide(SWAPPED, "drop")
    found.save("audit.npz")
    found, moved = dyn.Audit.load("audit.npz"), dataset(ROWS, form).shuffle(0)
    right = dataset([row for at, row in enumerate(ROWS) if at not in SWAPPED], form).remove_columns("source")
    assert sorted(map(str, found.apply(moved).remove_columns("source"))) == sorted(map(str, right))
    (trainer := trainer_of(**CASES[case] | {"policies": dyn.UseAudit(found)}, per_device_train_batch_size=30)).train()
    assert np.flatnonzero(trainer.stats.seen == 0).tolist() == SWAPPED


def test_use_audit_refuses_rows_that_have_been_shuffled_since():
    with pytest.raises(ValueError, match="other texts than the audit's rows"):
        trainer_of(ROWS[::-1], policies=dyn.UseAudit(audit(trainer_of()))).train()


def made_by(data, given=(), kind=trl.SFTTrainer, policies=(), words=None, **options):
    given = {"processing_class": words or tokenizer(), **dict(given)}
    return Setup(kind, learned_model).trainer(policies, data, given, **options)


@pytest.mark.parametrize(
    "row_of, options",
    [
        (lambda q, a: {"q": q, "a": a}, {"given": {"formatting_func": lambda row: f"{row['q']} {row['a']}"}}),
        (lambda q, a: {"chosen": f"{q} {a}", "rejected": f"{q} ba be"}, {"kind": trl.DPOTrainer}),
        (as_tokens, {"max_length": 10}),
        (lambda q, a: {"body": f"{q} {a}"}, {"dataset_text_field": "body", "policies": None}),
    ],
    ids=["formatted", "implicit prompt", "truncated", "another field"],
)
def test_apply_needs_nothing_that_trl_has_added_or_cut(row_of, options):
    data = datasets.Dataset.from_list([row_of(*row) for row in ROWS])
    (found := audit(made_by(data, **options))).decide(SWAPPED, "drop")
    assert list(found.apply(data)) == [row for at, row in enumerate(data) if at not in SWAPPED]


def test_a_chats_tools_are_part_of_its_prompt():
    (words := tokenizer()).chat_template = "<system> {% if tools %}{{ tools[0].name }} {% endif %}" + TEMPLATE
    tools = [json.dumps([{"name": "Be brief"}] * (row % 4 == 0)) for row in range(len(ROWS))]
    found = audit(made_by(dataset(ROWS, "messages").add_column("tools", tools), words=words))
    assert found.table.p_wrong.notna().all() and found.table.duplicate_of.isna().all()
    heads = [f"<system> {'Be brief ' * (row % 4 == 0)}<system> Be brief <user>" for row in range(len(ROWS))]
    written = [(f"{head} {prompt} <assistant>", answer) for head, (prompt, answer) in zip(heads, ROWS)]
    np.testing.assert_allclose(found.table.p_wrong, audit(trainer_of(written)).table.p_wrong, atol=1e-3)


def test_an_evaluation_set_that_is_called_train_is_left_out():
    found = audit(trainer_of(held_out={"train": dataset(ROWS[:9])}))
    assert keys_of(found, "wrong_label") == SWAPPED and "called 'train' is left out" in str(found)


def test_the_review_leaves_out_the_lines_of_a_template():
    words = SimpleNamespace(decode=lambda tokens, **_: bytes(tokens).decode())
    prompts = [np.array(list(f"system\nBe brief\nuser\nWhat is {it}?\nassistant\n".encode())) for it in "AB"]
    assert Exchanges(prompts, [np.array(list(b" Yes"))] * 2, words).pieces(1) == ["What is B?\n", "Yes"]


def test_an_answer_cannot_be_relabelled_and_the_workbook_has_its_text():
    found = audit(trainer_of())
    with pytest.raises(ValueError, match="as answers, masks and tokens cannot. Drop the rows"):
        found.decide(SWAPPED[:1], "accept")
    found.to_excel("review.xlsx")
    cells = [cell for sheet in openpyxl.load_workbook("review.xlsx") for row in sheet.values for cell in row]
    assert "{}\n«{}»".format(*ROWS[SWAPPED[0]]) in cells
