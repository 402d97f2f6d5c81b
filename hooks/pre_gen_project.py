"""Refuse bad answers before anything is generated."""

import json
import re
import sys

NAME = json.loads(r""" {{ cookiecutter.project_name | tojson }} """)
SLUG = json.loads(r""" {{ cookiecutter.project_slug | tojson }} """)

if not hasattr(sys, "stdlib_module_names"):
    sys.exit("This template needs Python 3.10 or newer.")
if not NAME.strip() or not NAME.isprintable():
    sys.exit(f"project_name must be one line of text, not {NAME!r}.")
if not re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9_-]{0,98}[A-Za-z0-9])?", SLUG):
    sys.exit(
        f"project_slug {SLUG!r} cannot name a folder and a Python project. "
        "Use up to 100 ASCII letters and digits, with _ or - between them, such as my_project."
    )
