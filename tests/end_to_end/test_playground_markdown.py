"""The playground's Markdown, in a real Chromium."""

import pytest

from tests.support.browser import needs_chromium, visiting

pytestmark = needs_chromium

RENDER = """async (texts) => {
    const { renderMarkdown } = await import("./playground/markdown.js");
    return texts.map((text) => {
        const root = document.createElement("div");
        for (const block of renderMarkdown(text)) root.append(block);
        return READ;
    });
}"""
HTML = 'root.innerHTML.replace(/ (title|target|rel)="[^"]*"/g, \'\')'
DEPTH = (
    "(function deep(node) { return [...node.children].reduce((n, c) => Math.max(n, deep(c) + 1), 0); })(root)"
)
SAMPLES = {
    "# One\n### Three *x*\n#no": "<h2>One</h2><h4>Three <em>x</em></h4><p>#no</p>",
    "a\nb\r\n\r\nc\n\n- - -": "<p>a\nb</p><p>c</p><hr>",
    "**a** *b* __c__ ~~d~~ ***e***": "<p><strong>a</strong> <em>b</em> <strong>c</strong> <del>d</del> "
    "<em><strong>e</strong></em></p>",
    "*a **b** c* (*d*) **e:**f": "<p><em>a <strong>b</strong> c</em> (<em>d</em>) <strong>e:</strong>f</p>",
    r"snake_case_name, 2*3*4, a * b * c, \*d\*": "<p>snake_case_name, 2*3*4, a * b * c, *d*</p>",
    "`*a*` ``b`c`` `open": "<p><code>*a*</code> <code>b`c</code> `open</p>",
    "```py\n# a\n\n\t*b*\n```\nc": "<pre><code># a\n\n\t*b*</code></pre><p>c</p>",
    "Do:\n- a\n  - b\n\n- c": "<p>Do:</p><ul><li><p>a</p><ul><li><p>b</p></li></ul></li>"
    "<li><p>c</p></li></ul>",
    "3. a\n  ```\n  b\n  ```\n7) c": '<ol start="3"><li><p>a</p><pre><code>b</code></pre></li>'
    '<li value="7"><p>c</p></li></ol>',
    "42.": "<p>42.</p>",
    "> a\n> > b": "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote>",
    "| a | b |\n|---|--:|\n| `c` | d\\|e |\nf": '<table><thead><tr><th>a</th><th class="right">b</th></tr>'
    '</thead><tbody><tr><td><code>c</code></td><td class="right">d|e</td></tr></tbody></table><p>f</p>',
    "a | b\nc | d": "<p>a | b\nc | d</p>",
    '[*a*](https://a.test/b_(c) "d")': '<p><a href="https://a.test/b_(c)"><em>a</em></a></p>',
    "(http://a.test/_b_c). <mailto:a@b.test>": '<p>(<a href="http://a.test/_b_c">http://a.test/_b_c</a>). '
    '<a href="mailto:a@b.test">mailto:a@b.test</a></p>',
    "![a cat](https://a.test/cat.png)": '<p><a href="https://a.test/cat.png">a cat</a></p>',
    "[a](javascript:b()) [c](data:,d) [e](/f)": "<p>[a](javascript:b()) [c](data:,d) [e](/f)</p>",
    "<script>a</script> &amp;": "<p>&lt;script&gt;a&lt;/script&gt; &amp;amp;</p>",
    "**half and [a](htt": "<p>**half and [a](htt</p>",
    "```\nhalf": "<pre><code>half</code></pre>",
}


@pytest.fixture(scope="module")
async def render(browser, shared_server):
    async with visiting(browser, shared_server.url) as page:
        yield lambda texts, read: page.evaluate(RENDER.replace("READ", read), texts)


async def test_markdown_becomes_elements_and_html_and_other_links_stay_text(render):
    assert dict(zip(SAMPLES, await render(list(SAMPLES), HTML), strict=True)) == SAMPLES


async def test_a_half_streamed_answer_shows_every_word_that_has_come(render):
    whole = (
        "# Q\n\n**Q *Q*** [Q](http://a.test)\n1. Q\n   - `Q`\n\n|Q|Q|\n|-|-|\n|Q|Q|Q|\n\n> Q\n```\nQ\n```\nQ"
    )
    beginnings = [whole[:end] for end in range(len(whole) + 1)]
    shown = await render(beginnings, "root.textContent")
    assert [text.count("Q") for text in shown] == [text.count("Q") for text in beginnings]


async def test_pathological_text_keeps_its_words_and_nests_only_so_deep(render):
    """At this length, work that grew with its square would take minutes for each."""
    pieces = ["*Q ", "Q* ", "[Q", "[Q](", "](Q()", "> ", "- ", " ", "|", "_Q *", "<http:Q", "\\", "#"]
    texts = [piece * 100_000 + "Q" for piece in pieces]
    texts += ["*Q " * 50_000 + "Q* " * 50_000, "http://Q" + "." * 200_000, "```" + " " * 200_000 + "`Q"]
    texts += ["Q|" * 5000 + "\n" + "-|" * 5000 + "\nQ|" * 5000, "".join("`" * n + "Q" for n in range(600))]
    texts += ["".join(" " * 2 * n + "- Q\n" for n in range(500)), "Q" + "`" * 100_000 + "Q"]
    results = await render(texts, f"[root.textContent.split('Q').length - 1, {DEPTH}]")
    assert [count for count, _ in results] == [text.count("Q") for text in texts]
    assert max(depth for _, depth in results) < 64
