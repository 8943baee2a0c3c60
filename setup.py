"""Hands setuptools the version and requirements, whose one home is settings.ini."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import setup

parser = ConfigParser()
parser.read(Path(__file__).with_name("settings.ini"), encoding="utf-8")
settings = parser["DEFAULT"]
images = settings["image_requirements"].split()

setup(
    version=settings["version"],
    install_requires=settings["requirements"].split(),
    extras_require={"images": images, "dev": images + settings["dev_requirements"].split()},
)
