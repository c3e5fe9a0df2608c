"""`python -m pt3_perception` is `pt3`."""

from pt3_perception.cli.main import start

start()
