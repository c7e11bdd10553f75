import functools
import json

import pytest

from grpox.core.errors import UserError
from grpox.rewards.spec import Reward, as_reward


def test_suffixes_set_fields_and_describe_reads_back():
    reward = as_reward("a,b/r.py:f,weight=.2,role=auxiliary,pool=true,name=7,kwargs.n=[1,2]")
    assert reward == Reward("a,b/r.py:f", 0.2, "auxiliary", "7", None, True, {"n": [1, 2]})
    assert as_reward(json.loads(json.dumps(reward.describe()))) == reward


def test_describe_holds_no_address_and_no_credential():
    kwargs = {"client": object(), "api_key": "hush", "max_tokens": 3}
    described = Reward(functools.partial(len), kwargs=kwargs).describe()
    assert described["function"] == "<len>"
    assert described["kwargs"] == {"client": "<object>", "max_tokens": 3}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("math,wieght=2", "Did you mean 'weight'"),
        ("math,weight=much", "finite number"),
        ("math,weight=NaN", "finite number"),
        ("math,role=aux", "auxiliary"),
        ({"weight": 1}, "'function'"),
        (3, "FILE.py:NAME"),
    ],
)
def test_mistakes_are_named(given, message):
    with pytest.raises(UserError, match=message):
        as_reward(given)
