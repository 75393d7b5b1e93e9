import html
import re

import pytest
from markdown_it import MarkdownIt

import gril_jax as gril
from gril_jax import InputError
from gril_jax._results._tables import interval, latex, markdown
from tests.support import AWKWARD_AGENT


def rendered(text):
    page = MarkdownIt().enable(["table", "strikethrough"]).render(text)
    rows = re.findall(r"<tr>(.*?)</tr>", page, re.DOTALL)
    return [list(map(html.unescape, re.findall(r"<t[dh][^>]*>([^<]*)</t", row))) for row in rows]


def test_markdown_shows_the_last_means(trio):
    header, *rows = rendered(gril.table(trio, metrics=["regret", "pulls"]))
    assert header == ["agent", "regret", "pulls[0]", "pulls[1]"]
    assert [row[0] for row in rows] == ["thompson", AWKWARD_AGENT, "random"]
    last = gril.summarise(trio).query("t == 400 and metric == 'regret'").iloc[-1]
    assert rows[2][1] == interval(last["mean"], last["low"], last["high"])
    assert float(rows[2][1].split()[0]) == pytest.approx(0.4 * 400, abs=3)  # half the gap of 0.8


@pytest.mark.parametrize("text", ["a_b", "_a_", "[x](y)", "&amp; &", "`c` ~~d~~", r"\| \\", "<i>"])
def test_markdown_text_stays_text(text):
    assert rendered(f"| h |\n| - |\n| {markdown(text)} |")[1] == [text]


def test_latex(trio):
    text = gril.table(trio, "latex", baseline="random", labels={"thompson": r"TS & $\pi_T$ 5%"})
    assert r"TS \& $\pi_T$ 5\% & random & $-$1" in text
    name = r"\_a\_b \& 50\% \$\textbackslash{}x\textasciicircum{}\{\$ \textbar{} \textless{}b"
    assert name + r"\textgreater{}{*}$\epsilon${*} & random" in text
    assert latex("[1]--λΓ") == r"{[}1]-{}-$\lambda$$\Gamma$"


def test_a_doubtful_interval_is_explained(trio):
    assert "too few" in gril.table(trio.isel(run=slice(4)))
    assert "too few" not in gril.table(trio.sel(agent="random"), metrics=["regret"])


def test_bad_options(trio):
    with pytest.raises(InputError, match="did you mean 'latex'"):
        gril.table(trio, format="latx")
    with pytest.raises(InputError, match="did you mean 'regret'"):
        gril.table(trio, metrics=["regert"])
    with pytest.raises(InputError, match="not a result"):
        gril.table(trio["regret"])
