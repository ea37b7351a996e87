import runpy

from setuptools import setup

setup(**runpy.run_path("wheel_options.py")["OPTIONS"])
