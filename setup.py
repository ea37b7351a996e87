"""Puts the templates and the compiled runtime into the wheel. Everything else is in pyproject.toml."""

import runpy

from setuptools import find_namespace_packages, setup

setup(
    packages=[
        *find_namespace_packages(include=["buildsys", "buildsys.*"]),
        "buildsys.templates",
        *(f"buildsys.templates.{name}" for name in find_namespace_packages("templates")),
        *find_namespace_packages("runtime/python", exclude=["*__pycache__", "*.egg-info"]),
    ],
    package_dir={
        "buildsys": "buildsys",
        "buildsys.templates": "templates",
        "buildsys_runtime": "runtime/python/buildsys_runtime",
    },
    package_data={"": ["*.*"]},
    **runpy.run_path("runtime/wheel_options.py")["OPTIONS"],
)
