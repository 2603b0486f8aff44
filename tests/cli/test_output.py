import logging

import pytest

from shiftzoo import ShiftzooError
from shiftzoo.cli.output import StderrHandler, print_summary, require_replaceable_csv, translate_keywords


@pytest.mark.parametrize(
    ("keyword_argument", "expected_option"),
    [
        ("`tune='off'`", "--tune off"),
        ("`minutes=0`", "--minutes 0"),
        ("`minutes=nan`", "--minutes nan"),
        ("`target_accuracy=0.95`", "--target-accuracy 0.95"),
        ("`test_domain='Real World'`", "--test-domain 'Real World'"),
        ("`zoo=`", "--zoo"),
        ("`site=NAME`", "--site NAME"),
        ("`one_domain=True`", "--one-domain"),
        ("`race=False`", "--no-race"),
        ("`pixel_range=(0, 4095)`", "--pixel-range 0 4095"),
        ("`classes=['cat', 'dog']`", "--classes cat,dog"),
        ("`class_priors={'cat': 0.9, 'dog': 0.1}`", "--class-priors cat=0.9,dog=0.1"),
        ("`columns=`", "--column"),
        ("`columns={'label': 'species', 'unit': 'slide id'}`", "--column label=species --column 'unit=slide id'"),
    ],
)
def test_keyword_is_translated_to_option(keyword_argument, expected_option):
    assert translate_keywords(f"Pass {keyword_argument}.") == f"Pass {expected_option}."


def test_every_keyword_in_message_is_translated():
    message = "`minutes=0` is not positive. Pass `tune='off'` to `shiftzoo fit`."
    assert translate_keywords(message) == "--minutes 0 is not positive. Pass --tune off to `shiftzoo fit`."


@pytest.mark.parametrize("message", ["Run `shiftzoo zoo`.", "As in label=species.", "Set `HF_HUB_OFFLINE=1`.", "`a=b"])
def test_other_text_is_not_translated(message):
    assert translate_keywords(message) == message


def test_log_messages_are_translated_and_escaped(capsys):
    record = logging.makeLogRecord({"msg": "Pass `tune='off'` for \x1b[31m."})
    StderrHandler().emit(record)
    assert capsys.readouterr().err == "Pass --tune off for \\x1b[31m.\n"


def test_summaries_are_translated_and_escaped(capsys):
    print_summary({"Left out": "Remove \x1b[31m from `zoo=`."})
    assert capsys.readouterr().out == "\nLeft out  Remove \\x1b[31m from --zoo.\n"


def test_csv_with_only_byte_order_mark_is_not_replaceable(tmp_path):
    path = tmp_path / "labels.csv"
    path.write_text("\ufeff", encoding="utf-8")
    with pytest.raises(ShiftzooError):
        require_replaceable_csv(path, headers=[["id", "label"]])
