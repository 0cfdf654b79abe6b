"""`fp8autocast run`, on programs that know nothing of FP8."""

import json
import os
import subprocess
import sys

import pytest

from fp8autocast.cli import main
from tests.support.language_models import llama, saved_with_a_tokenizer
from tests.support.paths import ROOT

SCRIPT = """
import sys
assert "torch" not in sys.modules
import torch, transformers
config = transformers.LlamaConfig(vocab_size=64, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
settings = transformers.TrainingArguments(sys.argv[1], max_steps=1, save_steps=1, use_cpu=True, report_to="none")
rows = [{"input_ids": row, "labels": row} for row in torch.randint(64, (16, 8))]
transformers.Trainer(transformers.LlamaForCausalLM(config), settings, None, rows).train()
"""  # noqa: E501
TORCHRUN = "-m", "torch.distributed.run", "--nproc-per-node=1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"


def python(folder, *arguments):
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(folder)]), "GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.run([sys.executable, *arguments], cwd=folder, env=env, capture_output=True, text=True)


def test_a_script_under_torchrun_trains_with_the_options(tmp_path):
    pytest.importorskip("accelerate")
    (tmp_path / "train.py").write_text(SCRIPT)
    done = python(tmp_path, *TORCHRUN, "-m", "fp8autocast", "run", "--no-unpad", "train.py", "out")
    assert done.returncode == 0 and "no Hugging Face Trainer" not in done.stderr, done.stderr[-2000:]
    assert "unpad: off: unpad=False" in done.stdout and list((tmp_path / "out/checkpoint-1").glob("fp8_meta*.npz"))


def test_trls_command_line_trains_in_the_process_that_it_launches(tmp_path):
    pytest.importorskip("trl")
    model = saved_with_a_tokenizer(llama(), tmp_path / "model")
    (model / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "~"})
    )
    (tmp_path / "data").mkdir()
    (tmp_path / "data/train.jsonl").write_text((json.dumps({"text": "Eight bits."}) + "\n") * 8)
    options = f"--model_name_or_path {model} --dataset_name data --output_dir out --max_steps 1 --use_cpu --bf16 false"
    done = python(tmp_path, "-m", "fp8autocast", "run", "--recipe", "rowwise", "trl", "sft", *options.split())
    assert done.returncode == 0 and "no Hugging Face Trainer" not in done.stderr, done.stderr[-2000:]
    assert "run in FP8, under RowwiseScaling" in done.stdout


def test_a_module_keeps_its_arguments_status_and_sitecustomize_and_is_told_of_no_trainer(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.customized = True")
    (tmp_path / "plain.py").write_text("import sys; print(sys.customized, sys.argv[1:]); sys.exit(7)")
    done = python(tmp_path, "-m", "fp8autocast", "run", "-m", "plain", "--recipe", "a b", "-m", "--help")
    assert (done.returncode, done.stdout) == (7, "True ['--recipe', 'a b', '-m', '--help']\n")
    assert "no Hugging Face Trainer was made" in done.stderr


def test_a_program_that_is_not_there_is_named(capsys):
    assert main(["run", "absent.py"]) == 1 and "absent.py is neither" in capsys.readouterr().err
