import base64
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import sounder
from sounder._health.findings import Finding
from sounder._runs import lock
from sounder._runs.folder import RunFolder
from sounder._tools.report import charts, setups

pytest.importorskip("matplotlib")

HOSTILE = r'<script>document.title="hit"</script> $\frac{$ & "猪"'


def write_run(path, returns, seed=0, lr=0.1, env="Maze-v0", **columns):
    Path(path).mkdir(parents=True)
    folder = RunFolder(path)
    folder.write_config(
        {"env": env, "steps": 300, "seed": seed, "algo": {"name": "ppo", "lr": lr, "gamma": 0.9}}
    )
    for n, value in enumerate(returns, 1):
        # The first row covers one second, and the second three.
        shares = {"time_env": 1.0 * (n == 1), "time_learn": 1.0 * (n > 1)}
        row = {"steps": 100 * n, "seconds": n * n, "return_mean": value, **shares}
        folder.add_metrics(row | {name: values[n - 1] for name, values in columns.items()})
    return folder


def words_of(file):
    return " ".join(re.sub(r"<style>.*</style>|<[^>]*>", " ", Path(file).read_text(), flags=re.S).split())


@pytest.mark.slow
def test_seeds_are_grouped_and_setups_compared(command):
    for seed, last in enumerate((10, 20, 30)):
        write_run(f"runs/a/seed-{seed}", [None, 1, last], seed)
    write_run("runs/b", [0, 5], lr=0.5).add_finding(Finding("stuck", "It is flat.", "Why.", "Do this."))
    write_run("runs/c", [1], env="Other-v0")
    assert command("report runs runs/b")[:2] == (0, "Wrote report.html\n")
    words = words_of("report.html")
    assert "5 runs in 3 setups" in words
    assert "ppo lr=0.1 3 seeds 20.00 ± 24.84" in words  # 4.303 × 10 / √3
    assert "setting ppo lr=0.1 ppo lr=0.5 algo.lr 0.1 0.5 Settings in common" in words
    assert "ppo lr=0.5 25% 75% 50 steps/s" in words
    assert "runs/b 0 5.00 200 4.0 stopped early" in words
    assert words.index("It is flat. Why. Do this.") < words.index("Maze-v0") < words.index("Other-v0")


def test_each_candidate_is_labelled_by_its_own_run_of_auto(command):
    for name, seed, steps in (("a", 0, 100), ("b", 1, 100), ("c", 0, 200)):
        folder = write_run(f"runs/{name}", [1], verdict=[f"{name} is done."])
        folder.write_config({"env": "Maze-v0", "steps": steps, "seed": seed, "algo": "auto"})
        write_run(f"runs/{name}/candidates/ppo", [1], seed)
    found = setups.group(setups.read([Path("runs")])[0])
    assert [(setup.label, len(setup.records)) for setup in found] == [
        ("auto steps=100", 2),
        ("auto steps=100: ppo", 2),
        ("auto steps=200", 1),
        ("auto steps=200: ppo", 1),
    ]
    words = words_of(sounder.report("runs/a", [Path("runs/b"), "runs/c"], out="page.html"))
    assert "3 runs in 2 setups" in words
    assert "auto steps=100 seed 1 b is done. auto steps=200 c is done." in words


def test_the_band_spans_the_seeds_as_far_as_all_have_run(command):
    write_run("runs/0", [0, 10, 99]), write_run("runs/1", [2, 30], seed=1)
    grouped = setups.group(setups.read([Path("runs")])[0])
    with charts._figure(3, 3) as figure:
        charts._draw(axes := figure.subplots(), grouped, charts.headline(grouped)[0], each_seed=True)
    assert axes.lines[0].get_xydata()[[0, -1]].tolist() == [[100, 1], [200, 20]]
    band = axes.collections[0].get_paths()[0].vertices
    assert set(band[band[:, 0] == 200, 1]) == {10, 30}


def test_a_run_in_progress_with_a_damaged_neighbour(command):
    write_run("runs/young", []), write_run("runs/live", [1, 2], lr=0.2), write_run("runs/damaged", [1])
    with Path("runs/live/metrics.jsonl").open("a") as file:
        file.write('{"steps": 300, "sec')
    Path("runs/damaged/metrics.jsonl").write_text("oops\n")
    with lock.lock_folder(Path("runs/live")):
        code, _, errors = command("report runs")
    words = words_of("runs/report.html")
    assert (code, "damaged at line 1" in errors, "damaged at line 1" in words) == (0, True, True)
    assert "runs/live 0 2.00 200 4.0 in progress" in words
    assert command("report runs/damaged")[0] == 1
    assert command("report nowhere")[0] == 2


@pytest.mark.slow
def test_a_search(command):
    sounder.search(lambda c: c["size"], {"size": [1, 7]}, budget=40, batch=8, seed=0, out="s", progress=False)
    assert command("report s --png s.png")[0] == 0
    assert "7.0000 40 stopped by budget" in words_of("s/report.html")
    assert "{&quot;size&quot;: 7}" in words_of("s/report.html")


@pytest.mark.slow
def test_a_png_takes_dollar_signs_as_text(command):
    from matplotlib.image import imread

    write_run("runs/a", [1, 2], env=HOSTILE, lr=HOSTILE), write_run("runs/b", [2, 1], env=HOSTILE)
    assert command("report runs --png pictures/curve.png")[0] == 0
    colours = np.unique(np.rint(255 * imread("pictures/curve.png")).astype("u1").view("u4"))
    assert {0xFFEB6325, 0xFF0A71E8} <= set(colours.tolist())


def test_the_page_in_a_browser(command, tmp_path):
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if browser is None:
        pytest.skip("no Chromium on PATH")
    columns = {f"info/{HOSTILE}": [1, 2], "flat": [3, 3], "odd": ["text", float("inf")]}
    write_run("runs/<b>", [1, 2], env=HOSTILE, lr=HOSTILE, **columns).add_finding(Finding(*[HOSTILE] * 4))
    write_run("runs/b", [2, 1], env=HOSTILE)
    command("report runs")
    # The page allows no script, so a frame around it takes the measurements.
    Path("frame.html").write_text("""<meta charset=utf-8><iframe src="runs/report.html" width=400 onload="
        const page = this.contentDocument;
        document.body.textContent = 'RESULT' + btoa(unescape(encodeURIComponent(JSON.stringify({
            text: page.body.innerText,
            scripts: page.scripts.length,
            drawn: [...page.images].map(image => image.naturalWidth > 0),
            fetched: this.contentWindow.performance.getEntriesByType('resource').length,
            wide: page.documentElement.scrollWidth > 400}))))"></iframe>""")
    flags = (
        "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
        "--disable-component-update --disable-sync --allow-file-access-from-files --dump-dom"
    ) + " --no-sandbox" * (os.geteuid() == 0)
    words = [
        browser,
        *flags.split(),
        f"--user-data-dir={tmp_path / 'profile'}",
        (tmp_path / "frame.html").as_uri(),
    ]
    dom = subprocess.run(words, capture_output=True, text=True, timeout=200, check=True).stdout
    seen = json.loads(base64.b64decode(re.search(r"RESULT([\w+/=]+)", dom)[1]))
    text = seen.pop("text")
    assert seen == {"scripts": 0, "drawn": [True] * 3, "fetched": 0, "wide": False}
    assert all(part in text for part in (f"info/{HOSTILE}", f"{HOSTILE} {HOSTILE}", "runs/<b>", "flat = 3"))


@pytest.mark.slow
def test_seeds_and_the_report_give_the_users_measure(command):
    _, out, _ = command("train a2c envs.py:Graded --steps 1000 --seeds 2 --best-by=-info/wrong --out runs/a")
    command("train a2c envs.py:Graded --steps 0 --out runs/untrained")
    assert command("report runs --out report.html")[0] == 0
    mean = np.mean([RunFolder(f"runs/a/seed-{seed}").metrics()[-1]["info/wrong"] for seed in (0, 1)])
    (said,) = re.findall(r"Last info/wrong: (\S+) ±", out)
    assert float(said) == pytest.approx(mean, abs=0.005)
    words = words_of("report.html")
    assert f"2 seeds {said} ±" in words
    assert "stopped early" not in words
