"""Supplies the dynamic fields of pyproject.toml from settings.ini."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import setup

parser = ConfigParser()
parser.read_string((Path(__file__).parent / "settings.ini").read_text(encoding="utf-8"))
settings = parser["DEFAULT"]
name, extras = settings["lib_name"], ("audit", "distributed", "lightning", "transformers", "test", "dev", "bench")

setup(
    author=settings["author"],
    license_expression=settings["license"],
    keywords=settings["keywords"].split(),
    classifiers=["Programming Language :: Python :: 3", "Typing :: Typed"],
    install_requires=settings["requirements"].split(),
    extras_require={extra: settings[f"{extra}_requirements"].split() for extra in extras},
    entry_points={"console_scripts": settings["console_scripts"].split(), "nbdev": [f"{name}={name}._modidx:d"]},
)
