"""A program written against the release keeps working: its names, arguments, defaults and flags are all still there."""

import argparse
import json
import pathlib

import pytest

from tests.compatibility import surface

pytestmark = [pytest.mark.cpu, pytest.mark.quick]

RELEASED = json.loads(pathlib.Path(__file__).with_name("surface.json").read_text("utf-8"))


@pytest.mark.parametrize("package", RELEASED["packages"])
def test_the_released_names_take_the_released_calls(package):
    assert list(surface.breaks(RELEASED["packages"][package], surface.describe_package(package))) == []


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize("command", RELEASED["commands"])
def test_the_released_commands_take_the_released_flags(command):
    assert list(surface.command_breaks(RELEASED["commands"][command], surface.describe_command(command))) == []


def released(x, y=1, *rest, eps=0.5, save_product=False, **options): ...


@pytest.mark.parametrize(
    ("now", "fault"),
    [
        (lambda x=0, y=1, *others, new=2, save_product=True, eps=0.5, **more: 0, None),
        (lambda y, x=1, *rest, eps=0.5, save_product=False, **options: 0, "x is passed differently"),
        (lambda x, /, y=1, *rest, eps=0.5, save_product=False, **options: 0, "x is passed differently"),
        (lambda x, y=1, z=2, *rest, eps=0.5, save_product=False, **options: 0, "*rest is gone, or has moved"),
        (lambda x, y=1, *rest, eps=0.5, save_product=False: 0, "*options is gone"),
        (lambda x, y=1, *rest, epsilon=0.5, save_product=False, **options: 0, "eps is gone"),
        (lambda x, y=1, *rest, eps=0.25, save_product=False, **options: 0, "was 0.5 and is 0.25"),
        (lambda x, y=1, *rest, eps=0.5, save_product, **options: 0, "was False and is None"),
        (lambda x, y=1, *rest, eps=0.5, save_product=False, new, **options: 0, "new is new and required"),
    ],
)
def test_additions_pass_and_breaks_do_not(now, fault):
    before, after = ({"Layer": {"members": {"call": surface.describe(function)}}} for function in (released, now))
    found = list(surface.breaks(before, after))
    assert any(fault in message for message in found) if fault else found == []


def test_lost_names_choices_bases_and_fields_are_breaks():
    before = {"a": {}, "b": {"choices": ["x"]}, "c": {"bases": ["Module"]}, "d": {"fields": ["x"]}}
    after = {"b": {"choices": ["y"]}, "c": {"bases": []}, "d": {"fields": ["x", "y"]}}
    assert [message[0] for message in surface.breaks(before, after)] == list("abcd")


def test_new_flags_pass_and_changed_ones_do_not():
    def flags(**options):
        parser = argparse.ArgumentParser()
        for name, settings in options.items():
            parser.add_argument(f"--{name}", **settings)
        return surface.describe_parser(parser)

    before = flags(a={}, b={"default": 1}, c={"choices": "xy"})
    assert not list(surface.command_breaks(before, flags(a={}, b={"default": 1}, c={"choices": "xyz"}, d={})))
    broken = flags(b={"default": 2}, c={"choices": "x"}, d={"required": True})
    assert [message[2] for message in surface.command_breaks(before, broken)] == list("abcd")
