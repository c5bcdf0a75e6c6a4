"""A mistake in a model gives one message, with the user's file and line."""

import re
import textwrap

import pytest

from tests.support.commands import refusal, success

TEMPLATE = """\
import math
import numpy as np
from kilonet import nn

class Net(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 8, 3), nn.Linear(8, classes)
        {made}

    def forward(self, x):
        y = self.conv(x)
        {used}
        return self.head(nn.mean(y, dim=(1, 2)))

def model(classes):
    return Net(classes)
"""
MADE, USED = 9, 13

MISTAKES = [
    ("pass", "y = y + x", USED, r"\(N, 14, 14, 8\) and \(N, 16, 16, 3\) do not broadcast"),
    (
        "self.g = nn.Parameter(np.ones((8, 1, 1)))",
        "y = y * self.g",
        USED,
        r"\(N, 14, 14, 8\) and \(1, 8, 1, 1\).*channels-last",
    ),
    (
        "self.b = nn.Linear(9, 8)",
        "y = self.b(y)",
        USED,
        r"b \(Linear, made on line 9\): takes 9 channels, but gets \(N, 14, 14, 8\)",
    ),
    ("self.b = nn.Linear(1568, 8)", "y = self.b(y)", USED, "put nn.Flatten"),
    ("self.b = nn.Conv2d(8, 8, 15)", "y = self.b(y)", USED, "window of size 15 does not fit an input of side 14"),
    ("self.b = nn.LayerNorm(14)", "y = self.b(y)", USED, "takes 14 channels"),
    ("pass", "y = nn.concat([y, x])", USED, r"cannot join \(N, 14, 14, 8\) and \(N, 16, 16, 3\)"),
    ("pass", "y = nn.concat(y, y)", USED, "one list"),
    ("pass", "y, _ = nn.split(y, [4, 5])", USED, r"9 channels in all, but it gets \(N, 14, 14, 8\)"),
    ("pass", "y = nn.softmax(y, dim=1)", USED, "channels-last.*dim=-1"),
    ("pass", "y = y.mean((2, 3))", USED, r"dim=\(1, 2\) for the pixels"),
    ("pass", "y = nn.take_token(y, 0)", USED, "needs tokens.*nn.to_tokens"),
    ("pass", "y = nn.take_token(nn.to_tokens(y), -197)", USED, "has no tokens"),
    ("pass", "y = y if y.sum() > 0 else -y", USED, "`if`.*has no numbers.*nn.where"),
    ("pass", "y = max(y, 0)", USED, "nn.maximum"),
    ("pass", "y = np.exp(y)", USED, "np.exp cannot take a traced value.*nn.exp"),
    ("pass", "y = np.concatenate([y, y])", USED, "np.concatenate cannot take a traced value"),
    ("pass", "y = np.asarray(y)", USED, "NumPy cannot take a traced value"),
    ("pass", "y = math.tanh(y)", USED, "math module"),
    ("pass", "y = np.ones(8) * y", USED, "nn.Buffer"),
    ("pass", "y = y.permute(0, 3, 1, 2)", USED, "no permute"),
    ("pass", "y = y / x.shape[1]", USED, "height and width are not fixed"),
    ("pass", "y = y * 2 if self.training else y", USED, "one graph serves training and evaluation"),
    ("pass", "y = self.conv(None)", USED, "lack its return"),
    ("pass", "y = y * self.conv.weight", USED, "'conv.weight' is a layer's weight"),
    ("self.b = nn.BatchNorm1d(8)", "pass", MADE, "did you mean 'BatchNorm2d'"),
    ("pass", "y = nn.cat([y, y])", USED, "did you mean 'concat'"),
    ("pass", "y = undefined(y)", USED, "NameError"),
    ("pass", "y = nn.Linear(8, 8)(y)", USED, "has no name.*__init__"),
    ("self.b = [nn.Linear(8, 8)]", "y = self.b[0](y)", USED, "nn.ModuleList"),
    ("self.b = nn.BatchNorm2d(8)", "y = self.b(self.b(y))", USED, "called a second time"),
    ("self.b = nn.Linear(8, 8)", "pass", MADE, "'b.weight' has no effect on the logits"),
    ("self.b = nn.Linear(8, 8)", "self.b(y)", MADE, "'b.weight' has no effect on the logits"),
    ("self.t = nn.Parameter(0.5)", "y = nn.where(y > self.t, y, 0)", MADE, "'t' would never learn"),
    ("self.t = nn.Parameter(np.ones((2, 1, 1, 8)))", "y = y * self.t", USED, "line up with the batch"),
    ("self.t = 2 * nn.Parameter(0.5)", "pass", MADE, "only inside forward"),
    ("self.t = nn.Parameter(np.nan)", "pass", MADE, "finite"),
    ("self.conv.weight.data.fill_(0)", "pass", MADE, "nn.init"),
    ("self.conv.bias = nn.Parameter(np.ones(7))", "pass", 12, r"shape \(8,\)"),
    ("self.b = nn.Conv2d(8, 6, 3, groups=4)", "pass", MADE, "4 groups must divide"),
    ("self.b = nn.Conv2d(8, 8 / 2, 3)", "pass", MADE, "out_channels should be a whole number"),
    ("self.b = nn.Conv2d(8, 8, 3, padding_mode='reflect')", "pass", MADE, "padding_mode='reflect' is not supported"),
    ("self.b = nn.Conv2d(8, 8, 1, stride=65)", "y = self.b(y)", USED, "stride.*64"),
    ("self.b = nn.Sequential([nn.ReLU()])", "pass", MADE, r"unpack it with \*"),
    ("self.b = nn.Sequential(nn.ReLU)", "pass", MADE, r"write ReLU\(\)"),
    ("self.b = nn.Dropout(1.0)", "pass", MADE, "less than 1"),
    ("self.b = self", "pass", 16, "holds itself"),
    ("self.b = (", "pass", MADE, "SyntaxError"),
]


def message_for(code, folder, *overrides):
    (folder / "net.py").write_text(textwrap.dedent(code))
    return refusal("summary", "net.py", "image_size=16", *overrides, cwd=folder)


@pytest.mark.parametrize(("made", "used", "line", "expected"), MISTAKES, ids=lambda value: str(value)[:30])
def test_a_mistake_in_a_module(tmp_path, made, used, line, expected):
    message = message_for(TEMPLATE.format(made=made, used=used), tmp_path)
    assert f"net.py, line {line}: " in message and re.search(expected, message), message


def test_the_template_itself_is_right_and_numpys_scalars_are_numbers(tmp_path):
    used = "y = np.sqrt(2) * nn.ReLU()(y) / np.float32(y.shape[-1]) + (np.int64(1) < y)"
    (tmp_path / "net.py").write_text(TEMPLATE.format(made="pass", used=used))
    assert "9,224 parameters" in success("summary", tmp_path / "net.py")


@pytest.mark.parametrize(
    ("body", "line", "expected"),
    [
        ("return nn.Sequential(\nnn.Conv2d(3, 4, 1),\nnn.Linear(5, classes))", 5, r"1 \(Linear\): takes 5 channels"),
        ("return nn.Sequential(\nnn.Conv2d(3, classes, 1))", 4, r"gives \(N, 16, 16, 1000\); put nn.GlobalAvgPool"),
        (
            "return nn.Sequential(nn.GlobalAvgPool(),\nnn.Linear(3, 10))",
            4,
            r"\(N, 1, 1, 1000\), but gives \(N, 1, 1, 10\)",
        ),
        ("return [nn.ReLU()]", 2, "should return a module of kilonet.nn, but returns a list"),
        ("return nn.Module()", 3, "has no forward"),
        ("assert classes < 5, 'too many'", 3, "AssertionError: too many"),
    ],
)
def test_a_mistake_in_the_models_function(tmp_path, body, line, expected):
    message = message_for(f"from kilonet import nn\ndef model(classes):\n    {body}", tmp_path)
    assert f"net.py, line {line}: " in message and re.search(expected, message), message


def test_a_mistake_in_a_file_beside_the_model_names_that_file(tmp_path):
    (tmp_path / "parts.py").write_text("import numpy as np\n\ndef act(x):\n    return np.tanh(x)\n")
    code = "from kilonet import nn\nfrom parts import act\ndef model(classes):\n    return nn.Sequential(act)"
    assert "parts.py, line 4: " in message_for(code, tmp_path)


def test_a_size_that_only_training_has_still_names_the_line(tmp_path):
    code = TEMPLATE.format(made="self.b = nn.Conv2d(8, 8, 15)", used="y = self.b(y)")
    assert f"net.py, line {USED}: b (Conv2d" in message_for(code, tmp_path, "val_size=32")


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("model = 3", r"should define a function model\(classes\)"),
        ("def model(): pass", r"should define a function model\(classes\)"),
        ("def model(classes, width): pass", "give model_args.width="),
    ],
)
def test_a_file_without_a_usable_function(tmp_path, code, expected):
    assert re.search(f"net.py.*{expected}", message_for(code, tmp_path))
