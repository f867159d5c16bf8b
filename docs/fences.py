"""For the API reference: a docstring's doctests are code, where Markdown would take them for quotes."""

import re

import griffe


class Fences(griffe.Extension):
    def on_instance(self, *, obj, **_):
        if obj.docstring:
            fenced = re.sub(
                r"(?ms)^>>> .*?(?=\n\n|\Z)", r"```pycon\n\g<0>\n```", obj.docstring.value
            )
            obj.docstring.value = fenced
