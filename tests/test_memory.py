"""Peak memory as the work grows, in a process that is set up as the command's own is."""

import platform
import subprocess
import sys

import pytest
import support

pytestmark = pytest.mark.slow

MEASURE_KL = """
from overopt.base.process import prepare_process
prepare_process()

import resource, sys, transformers
from overopt.models.policy import Policy, kl_and_log_ratio
from overopt.text.encoder import Encoded

model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
policy = Policy(model, model.config.vocab_size, 1.0)
for count in (32, 320):
    rows = [Encoded([row] * 16, [0] + [1] * 15, 0, 1, 1, 16) for row in range(count)]
    kl_and_log_ratio(policy, policy, rows, batch_tokens=256)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it measures glibc's allocator")
def test_ten_times_the_answers_need_no_more_memory_for_their_kl(tmp_path):
    folder = support.save_model(tmp_path, support.byte_level_tokenizer(), vocab_size=50_000)
    environment = support.environment(CUDA_VISIBLE_DEVICES="")
    output = subprocess.check_output([sys.executable, "-c", MEASURE_KL, folder], env=environment, text=True)
    few, many = map(int, output.split())
    one_batch_of_logits = 16 * 15 * 50_000 * 4
    assert many - few < one_batch_of_logits / 2
