"""Write docs/reference.md from the docstrings, and from the help texts of the settings.

A docstring is Markdown. It may also have `Args:` and `Attributes:` sections, and name a page as docs/PAGE.md#HEADING.
"""

import argparse
import ast
import dataclasses
import functools
import inspect
import itertools
import pkgutil
import re
import textwrap
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import sounder
from sounder import _cli
from sounder._algorithms import registry
from sounder._config.options import Options
from sounder._config.schema import Settings

PAGE = Path(__file__).parent.parent / "docs" / "reference.md"
WIDTH = 116  # It leaves room to nest a list.
SETTING_COLUMNS = ("setting", "default", "meaning")
INTRODUCTION = """\
<!-- Do not edit this page. Edit the docstrings and help texts, and run: python scripts/reference.py -->

# Reference

This page lists every public name of `sounder`, and every setting. `help(sounder.train)` and the like show the same
docstrings, and `sounder.__version__` is the installed version.

A count may be written `1e6`, `1M`, `500k` or `1_000_000`. A misspelt name is refused with a valid one that is close, or
else with the list of them."""

SECTIONS = {
    "Training": "train Run resume imitate Partial SelfPlay Update SharedValue",
    "Agents": "load Agent evaluate Evaluation Planner Analysis from_sb3",
    "Algorithms": "Linear",
    "Networks": "Model PaddedList PaddedGraph",
    "Environments": "CompiledEnv CompiledGame Simulation Vectorized Atari Pick env_context tasks",
    "Logs": "Dataset record estimate Estimate",
    "Tools": "check CheckReport train_seeds Seeds compare Comparison tune Tuning report",
    "Black-box search": "search SearchResult Controller Permutation",
    "Your own loop": "compile CompiledFunction returns optim seed_worker",
    "Your own algorithm": "Algorithm Learner Loss learning",
    "The tensors of a loss": "learning.Tensor learning.cat learning.stack learning.where",
    "Errors": "SounderError ConfigError EnvError WorkerError CheckpointError",
    "Command line": "",
}
"""Where each name stands. The built-in algorithms come from their registry, and a module brings its own names."""
RESULTS = {
    "Analysis": "_planning.planner",
    "CheckReport": "_tools.check.report",
    "SearchResult": "_search.results",
    "Seeds": "_tools.seeds",
    "Tuning": "_tools.tune.result",
}
"""The homes of the classes that public functions return, and that `sounder` does not export."""
NOT_CALLED = {
    *RESULTS,
    *("Agent", "Batch", "Comparison", "CompiledEnv", "CompiledFunction", "CompiledGame", "Estimate"),
    *("Evaluation", "Learner", "Run", "Spaces", "Steps", "Task", "Tensor", "Update"),
}
"""Users are given these classes' instances, or subclass them, so their signatures are not shown."""
LEFT_OUT = re.compile(
    r"(Batch|SharedRMSprop)\..*|Evaluation\.(joined|knowing)|Heads\.(is_like|to_saved|from_saved)"
    r"|SelfPlay\.settled|Simulation\.(func|may_give_masks)|Spaces\.of|Tensor\.(value|map)"
)
"""Members that only the package needs, or that are described elsewhere, as a `Batch`'s arrays are in the guide."""


def page() -> str:
    """Return the text of the reference."""
    placed = [name for names in SECTIONS.values() for name in names.split()]
    algorithms = [kind.__name__ for kind in registry.NAMED.values()]
    if missing := set(sounder.__all__) - {*placed, *algorithms, "__version__"}:
        raise LookupError(f"Give {sorted(missing)} a place in SECTIONS, in scripts/reference.py.")
    contents = [f"- [{title}](#{title.lower().replace(' ', '-')})" for title in SECTIONS]
    blocks, objects = [INTRODUCTION, "\n".join(contents)], [find(name) for name in placed]
    for title, names in SECTIONS.items():
        blocks.append(f"## {title}")
        if title == "Algorithms":
            blocks += algorithm_blocks()
        if title == "Command line":
            blocks += command_blocks()
        for name in names.split():
            blocks += entry(name, objects)
    return "\n\n".join(blocks) + "\n"


def find(name: str) -> Any:
    """Return the object that has this name on the page."""
    return pkgutil.resolve_name(f"sounder.{RESULTS[name]}:{name}" if name in RESULTS else f"sounder:{name}")


def entry(name: str, placed: Sequence[Any], level: int = 3) -> Iterator[str]:
    """Yield the blocks about one name. A module's include those of its names that are not `placed` elsewhere."""
    thing = find(name)
    yield f"{'#' * level} `{name}`"
    if thing is sounder.tasks:  # The guide has a table of them.
        yield from prose(thing.__doc__)
        yield wrap(f"Its classes are {code_list(thing.__all__)}.")
    elif inspect.ismodule(thing):
        yield from prose(thing.__doc__)
        for member in thing.__all__:
            if getattr(thing, member) not in placed:
                yield from entry(f"{name}.{member}", placed, level + 1)
    elif inspect.isfunction(thing):
        yield signature_block(name, parameters(thing))
        yield from prose(thing.__doc__)
    elif inspect.isclass(thing):
        yield from class_blocks(name, thing, placed)
    else:
        yield from prose(constant_doc(name))


def class_blocks(name: str, kind: Any, placed: Sequence[Any]) -> Iterator[str]:
    """Yield a class's signature, docstring, settings and members."""
    attributes = inspect.cleandoc(kind.__doc__ or "").partition("Attributes:\n")[2]
    shown = {each for names, _ in definitions(attributes) for each in names.split(", ")}
    is_called = not (issubclass(kind, Exception | sounder.Algorithm) or kind.__name__ in NOT_CALLED)
    if is_called:
        constructor = kind.__new__ if issubclass(kind, tuple) else kind.__init__
        yield signature_block(name, parameters(constructor)[1:])
        shown.update(inspect.signature(constructor).parameters)
    yield from prose(kind.__doc__)
    if is_called and issubclass(kind, Settings):
        yield table(SETTING_COLUMNS, map(setting_row, settings_of(kind)))
    yield from member_blocks(kind, shown, placed)


def constant_doc(name: str) -> str:
    """Return the docstring that follows a constant's assignment, in the module that it is imported from."""
    module, _, short = name.rpartition(".")
    imports = [node for node in syntax(find(module)).body if isinstance(node, ast.ImportFrom)]
    home = next(node.module for node in imports if short in [alias.name for alias in node.names])
    return dict(assignments(syntax(pkgutil.resolve_name(str(home))).body))[short]


def algorithm_blocks() -> Iterator[str]:
    """Yield the blocks about the built-in algorithms. A setting that several of them share is listed once."""
    yield from prose(registry.__doc__, with_summary=False)
    common = [setting_row(field) for field in settings_of(sounder.Algorithm)]
    takers: dict[tuple[str, str, str], list[str]] = {}
    for kind in registry.NAMED.values():
        for row in map(setting_row, settings_of(kind)):
            takers.setdefault(row, []).append(kind.__name__)
    shared = {row: kinds for row, kinds in takers.items() if len(kinds) > 1 and row not in common}
    yield "### Settings of every algorithm"
    yield table(SETTING_COLUMNS, common)
    yield "### Settings of several algorithms"
    yield table(
        [*SETTING_COLUMNS, "algorithms"],
        [(*row, ", ".join(kinds)) for row, kinds in shared.items()],
    )
    for name, kind in registry.NAMED.items():
        yield f"### `{kind.__name__}`"
        yield from prose(kind.__doc__)
        own = [row for row, kinds in takers.items() if kinds == [kind.__name__]]
        yield f'Its name is `"{name}"`.' + (" These settings are its own:" if own else "")
        if own:
            yield table(SETTING_COLUMNS, own)


def command_blocks() -> Iterator[str]:
    """Yield the blocks about the `sounder` command."""
    yield table(["command", "purpose"], [(f"`{usage(name)}`", text) for name, text in _cli._COMMANDS.items()])
    yield from prose(_cli.main.__doc__, with_summary=False)
    yield "`sounder train` has a flag for each setting of the algorithm and of `Model`, and these for the run:"
    rows = map(setting_row, settings_of(Options))
    flags = [(name.replace("`", "`--", 1).replace("_", "-"), *rest) for name, *rest in rows]
    yield table(["flag", "default", "meaning"], flags)


def usage(command: str) -> str:
    """Return a command with its positional arguments."""
    parser = argparse.ArgumentParser(add_help=False)
    pkgutil.resolve_name(f"sounder._cli.{command}:configure")(parser)
    positionals = [action for action in parser._actions if not action.option_strings]
    words = [f"{action.metavar}{'...' if action.nargs in ('+', '*') else ''}" for action in positionals]
    return " ".join(["sounder", command, *words])


def settings_of(kind: type) -> list[dataclasses.Field[Any]]:
    return [field for field in dataclasses.fields(kind) if "help" in field.metadata]


def setting_row(field: dataclasses.Field[Any]) -> tuple[str, str, str]:
    """Return a setting's name, default and meaning. A help text may end with a default in words."""
    meaning, default = field.metadata["help"], ""
    if match := re.fullmatch(r"(.*) \(default: (.*)\)", meaning):
        meaning, default = match.groups()
    elif field.default is not None:
        default = f"`{literal(field.default)}`"
    return f"`{field.name}`", default, meaning


def member_blocks(kind: type, shown: Collection[str], placed: Sequence[Any]) -> Iterator[str]:
    """Yield a list of the public members that have a docstring, and then the names of others not yet `shown`."""
    owners = [kind, *itertools.takewhile(lambda base: is_unlisted(base, placed), kind.__mro__[1:])]
    inherited = {name for base in kind.__mro__[len(owners) :] for name in vars(base)}
    docs: dict[str, str] = {}
    for owner in owners:
        for name, doc in members(owner):
            if not (name.startswith("_") or LEFT_OUT.fullmatch(f"{kind.__name__}.{name}")):
                docs[name] = docs.get(name) or doc
    if items := [item(f"`{name}{call_of(kind, name)}`", doc) for name, doc in docs.items() if doc]:
        yield "Members:"
        yield "\n".join(items)
    if others := [name for name, doc in docs.items() if not (doc or name in inherited or name in shown)]:
        yield wrap(f"It also has {code_list(others)}.")


def call_of(kind: type, name: str) -> str:
    """Return the parameters of a method in brackets, and nothing for an attribute."""
    member = inspect.getattr_static(kind, name, None)
    function = member.__func__ if isinstance(member, classmethod) else member
    return f"({', '.join(parameters(function)[1:])})" if inspect.isfunction(function) else ""


def is_unlisted(base: type, placed: Sequence[Any]) -> bool:
    """Return whether a base class is Sounder's, and has no entry of its own."""
    is_listed = base in placed or base.__name__ in sounder.learning.__all__
    return base.__module__.startswith("sounder.") and not is_listed


def members(kind: type) -> Iterator[tuple[str, str]]:
    """Yield the name and docstring of each attribute and method. Only the source has those of attributes."""
    classes = [node for node in syntax(inspect.getmodule(kind)).body if isinstance(node, ast.ClassDef)]
    body = next(node.body for node in classes if node.name == kind.__name__)
    yield from assignments(body)
    for method in body:
        if isinstance(method, ast.FunctionDef):
            yield method.name, ast.get_docstring(method) or ""
            if method.name == "__init__":
                yield from assignments(method.body, on_self=True)


def assignments(body: Sequence[ast.stmt], on_self: bool = False) -> Iterator[tuple[str, str]]:
    """Yield each name that these statements assign to, with the docstring that follows it if there is one."""
    for statement, after in itertools.zip_longest(body, body[1:]):
        if isinstance(statement, ast.Assign | ast.AnnAssign):
            text = after.value if isinstance(after, ast.Expr) else None
            doc = str(text.value) if isinstance(text, ast.Constant) else ""
            targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
            for target in targets:
                for each in target.elts if isinstance(target, ast.Tuple) else [target]:
                    if match := re.fullmatch(r"self\.(\w+)" if on_self else r"(\w+)", ast.unparse(each)):
                        yield match[1], doc


@functools.cache
def syntax(module: Any) -> ast.Module:
    return ast.parse(inspect.getsource(module))


def parameters(function: Any) -> list[str]:
    """Return the parameters as a signature shows them, without annotations."""
    shown: list[str] = []
    for each in inspect.signature(function).parameters.values():
        if each.name == "misspelt":  # `train` takes misspelt names only to refuse them.
            continue
        if each.kind is each.KEYWORD_ONLY and not any(text.startswith("*") for text in shown):
            shown.append("*")
        stars = "*" if each.kind is each.VAR_POSITIONAL else "**" if each.kind is each.VAR_KEYWORD else ""
        shown.append(stars + each.name + ("" if each.default is each.empty else f"={literal(each.default)}"))
    return shown


def signature_block(name: str, shown: Sequence[str]) -> str:
    text = f"sounder.{name}({', '.join(shown)})"
    return f"```text\n{wrap(text, later='    ')}\n```"


def code_list(names: Iterable[str]) -> str:
    *first, last = (f"`{name}`" for name in names)
    return f"{', '.join(first)} and {last}" if first else last


def literal(value: Any) -> str:
    return f'"{value}"' if isinstance(value, str) else repr(value)


def prose(doc: str | None, with_summary: bool = True) -> Iterator[str]:
    """Yield a docstring's paragraphs as Markdown."""
    if not doc:
        raise ValueError("A public name has no docstring.")
    paragraphs = inspect.cleandoc(doc).split("\n\n")
    for paragraph in paragraphs if with_summary else paragraphs[1:]:
        first, _, rest = paragraph.partition("\n")
        if first in ("Args:", "Keyword Args:", "Attributes:"):
            yield first.replace("Keyword Args", "Further keyword arguments").replace("Args", "Arguments")
            yield "\n".join(
                item(", ".join(f"`{name}`" for name in names.split(", ")), text)
                for names, text in definitions(rest)
            )
        elif first.startswith("    "):
            yield f"```text\n{textwrap.dedent(paragraph)}\n```"
        elif first.startswith("|"):
            yield paragraph
        elif first.startswith("- "):
            yield "\n".join(wrap(linked(text), later="  ") for text in re.split(r"\n(?=- )", paragraph))
        else:
            yield wrap(linked(paragraph))


def definitions(section: str) -> list[tuple[str, str]]:
    """Return the names and the text of each item in a section such as `Args:`."""
    return re.findall(r"^    (\w[\w, ]*): (.*(?:\n        .*)*)", section, re.MULTILINE)


def item(label: str, doc: str) -> str:
    """Return an item of a list. Its paragraphs of text are joined, and its own lists are nested in it."""
    text, has_arguments, arguments = doc.partition("Args:\n")
    head = wrap(f"- {label}: {linked(text)}", later="    ")
    nested = list(prose(f"\nArgs:\n{arguments}"))[1:] if has_arguments else []
    return "\n".join([head, *(textwrap.indent(block, "    ") for block in nested)])


def linked(text: str) -> str:
    return re.sub(r"docs/([\w-]+\.md)(#[\w-]+)?", r"[\1](\1\2)", text)


def wrap(text: str, later: str = "") -> str:
    """Fill lines, without a break inside a span of code."""
    text = re.sub(r"`[^`]*`", lambda span: span[0].replace(" ", "\0"), " ".join(text.split()))
    filled = textwrap.fill(
        text, WIDTH, subsequent_indent=later, break_long_words=False, break_on_hyphens=False
    )
    return filled.replace("\0", " ")


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8", newline="\n")
