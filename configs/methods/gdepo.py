"""GDEPO on the embedded task.

The floor is ours; the paper's form has none. Without it, the length reward makes this task collapse
to empty answers: in a hard group, a right answer that is the longest gets an advantage of 0, and so
does the shortest wrong one.
"""


def get_config():
    return {"method": {"name": "gdepo", "gdepo_advantage": {"floor": 0.5}}}
