"""Beginnings of texts of many kinds, for a language model to continue.

From a random token a model mostly writes English prose. These lead it to what it would rarely write.
"""

CODE = (
    "import os\nimport sys\n\n\ndef",
    "    def __init__(self,",
    "        except ValueError as",
    "import numpy as np\n\n#",
    'class Parser:\n    """',
    "#include <stdio.h>\n\nstatic",
    "template <typename T>\nclass",
    "function update(options) {\n  var",
    "export const",
    "package org.example;\n\nimport java.",
    "package main\n\nfunc",
    "use std::io;\n\npub fn",
    "#!/bin/bash\n",
    "SELECT t.id,",
    '<!DOCTYPE html>\n<html>\n<body>\n<div class="',
    "<?php\n\nnamespace",
)
LANGUAGES = (
    "Die Geschichte der Stadt beginnt im",
    "Il y a quelques années, le",
    "El gobierno anunció ayer que",
    "这篇文章主要介绍",
    "Последние годы многие",
    "Negli ultimi anni la",
    "今日は、日本の",
    "A maior parte das pessoas não",
    "Het is belangrijk dat de",
    "أعلنت الحكومة أن",
    "오늘은 우리가",
    "W ostatnich latach coraz",
    "भारत में कई",
    "Bugün sizlere günlük hayatta",
    "Trong những năm gần đây,",
    "Det finns många sätt att",
)
NUMBERS = (
    "Problem: Solve 3x + 7 = 52.\nSolution:",
    '{"id": 4821, "',
    "\\begin{theorem}\nLet $",
    "| Year | Total |\n| --- | --- |\n| 19",
    "date,amount,code\n2021-03-14,",
    "Question: A shop sells 48",
    "2023-06-02 11:45:09 ERROR",
    "version: 2\nservices:\n ",
)
PROSE = (
    '"I never wanted this," she',
    "Section 4. Subject to the terms of this Agreement,",
    "honestly i dont get why",
    "Abstract\nWe study the",
    "LONDON - Shares of",
    "The film is",
    "A 54-year-old patient presented with",
    "The battle took place in",
)
REQUESTS = (
    "Write a Python function that",
    "What is 17 times",
    "Translate into French:",
    "Can you explain why",
    "Write a short story about",
    "Summarize this:",
    "¿Puedes decirme cómo",
    "List five",
)
"""How the user of a chat begins."""
