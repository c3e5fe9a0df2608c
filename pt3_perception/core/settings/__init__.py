"""Every setting, declared once: the source of keywords, configs, ROS parameters and their docs.

A field's docstring is its description in `docs/settings.md` and `config/default.yaml`. After
editing one, run `make reference`.
"""
