"""The dashboard in Chromium, against a running `graphlathe serve`."""

import re

import torch
from playwright.sync_api import expect

from graphlathe.display.html import report_page
from graphlathe_app.store import transitions
from tests.dashboard.browser import button, sign_in
from tests.dashboard.samples import MARKUP, graph, make_report


def job_address(page):
    return f"/v1/jobs/{page.url.rpartition('/')[2]}"


def drop(page, name, content):
    script = """([name, bytes]) => {
        const transfer = new DataTransfer();
        transfer.items.add(new File([new Uint8Array(bytes)], name));
        return transfer;
    }"""
    transfer = page.evaluate_handle(script, [name, list(content)])
    page.dispatch_event(".drop", "drop", {"dataTransfer": transfer})


def test_sign_in_upload_watch_read_and_download(embedded, page, tmp_path):
    nn, x = torch.nn, torch.randn(1, 3, 16, 16)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()).eval()
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "net.pt2")

    sign_in(page, embedded)
    assert embedded.key not in page.url
    page.get_by_role("link", name="New job").click()
    drop(page, "<b>tiny.pt2", (tmp_path / "net.pt2").read_bytes())
    page.get_by_label("Tags").fill("nightly, <i>ci")
    page.get_by_label("Model name").fill("<b>a/b:tiny")
    page.get_by_label("Threads").fill("1")
    page.get_by_text("More options").click()
    page.get_by_label("Tuning seconds").fill("0")
    page.get_by_label("Portable").check()
    page.get_by_label("Disable").fill("dead-cod")
    button(page, "Optimize").click()
    expect(page.get_by_role("alert")).to_contain_text("did you mean 'dead-code'?")
    page.get_by_label("Disable").fill("")
    button(page, "Optimize").click()

    expect(page.locator("#running")).to_be_visible()
    expect(page.get_by_role("heading", level=1)).to_have_text(
        "<b>a/b:tiny succeeded <i>ci nightly", timeout=180_000
    )
    address = job_address(page)
    report = embedded.http.get(f"{address}/report").json()
    assert [report["options"][name] for name in ("threads", "tuning_seconds", "portable")] == [
        1,
        0,
        True,
    ]
    bars = page.locator(".pygal-chart .color-1 title").all_text_contents()
    calls = sum(int(re.match(r"After: ([\d,]+)", bar)[1].replace(",", "")) for bar in bars)
    assert calls == len(report["timing"]["after"]["samples_ms"])
    expect(page.locator("[data-side=before] .canvas")).to_contain_text("batch_norm")
    expect(page.locator("[data-side=after] .canvas")).to_contain_text("conv")

    with page.expect_download() as started:
        page.get_by_role("link", name="Download").click()
    started.value.save_as(tmp_path / "result.pt2")
    torch.testing.assert_close(torch.export.load(tmp_path / "result.pt2").module()(x), model(x))
    button(page, "Copy").click()
    expect(button(page, "Copied")).to_be_visible()
    loading = f"torch.export.load({started.value.suggested_filename!r})"
    assert loading in page.evaluate("navigator.clipboard.readText()")

    page.get_by_role("link", name="Overview").click()
    point = page.get_by_label("Speed-up over time").locator("title")
    expect(point).to_contain_text(f"{report['timing']['speedup']:.2f}")

    page.go_back()
    with page.expect_navigation():
        button(page, "Run again").click()
    first, again = (embedded.http.get(path).json() for path in (address, job_address(page)))
    assert again["id"] != first["id"]
    assert all(again[name] == first[name] for name in ("options", "tags", "model_name"))


def test_signing_in_by_keyboard_leads_to_the_page_asked_for(embedded, page):
    page.goto(f"{embedded.url}/models")
    page.get_by_label("API key").press_sequentially("wrong\n")
    expect(page.get_by_role("alert")).to_contain_text("unknown")
    page.get_by_label("API key").fill(embedded.key)
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", level=1)).to_have_text("Models")
    button(page, "Sign out").click()
    expect(page.get_by_label("API key")).to_be_visible()


def test_a_file_that_is_no_program_is_explained(embedded, page, add):
    page.goto(f"{embedded.url}/new")
    drop(page, "net.pt2", b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    button(page, "Optimize").click()
    expect(page.get_by_role("alert")).to_contain_text("LFS")
    expect(button(page, "Optimize")).to_be_enabled()


def test_a_job_is_followed_from_the_queue_until_it_is_cancelled(page, add, store):
    job_id = add(model="late")
    page.locator("#activity").get_by_role("link", name="late").click()
    expect(page.get_by_role("status")).to_have_text("No live worker has a tpu device.")
    job = transitions.claim(store.engine, job_id, "worker", 600)
    transitions.renew(store.engine, job, 600, "Halfway there.", stage="layout", progress=0.5)
    expect(page.get_by_role("status")).to_have_text("layout")
    expect(page.get_by_role("progressbar")).to_have_attribute("value", "0.5")
    expect(page.locator("#log")).to_contain_text("Halfway there.")
    button(page, "Cancel").click()
    expect(page.get_by_text("The job was cancelled")).to_be_visible()


def test_markup_stays_text_and_pages_fit_a_phone(embedded, page, add, tmp_path):
    report = make_report(module=MARKUP, hardware=MARKUP, notes=[MARKUP])
    first, second = (add(report, MARKUP, [MARKUP]) for _ in range(2))
    add(model=MARKUP)
    (tmp_path / "report.html").write_text(report_page(report, MARKUP), encoding="utf-8")
    page.set_viewport_size({"width": 360, "height": 700})

    def check():
        expect(page.locator("main")).to_contain_text(MARKUP)
        assert page.locator("img").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 360

    for path in ("/", "/models?by=tag", "/models"):
        page.goto(embedded.url + path)
        check()
    page.get_by_role("link", name=MARKUP).click()
    page.wait_for_url(re.compile("/history"))
    check()
    for box in page.locator(".choice input").all():
        box.check()
    button(page, "Compare").click()
    page.wait_for_url(f"**/compare?first={first}&second={second}")
    check()
    for address in (f"{embedded.url}/jobs/{first}", (tmp_path / "report.html").as_uri()):
        page.goto(address)
        button(page, "Next transpose").last.click()
        expect(page.locator(".selection").last).to_contain_text(MARKUP)
        check()


def open_report(page, folder, **graphs):
    path = folder / "report.html"
    path.write_text(report_page(make_report(graphs=graphs), "net"), encoding="utf-8")
    page.goto(path.as_uri())


def test_a_graph_of_5000_nodes_draws_only_what_is_open(page, tmp_path):
    open_report(page, tmp_path, before=graph(5000), after=graph(5000, module=""))
    assert page.locator(".canvas [role=button]").count() < 200

    stage = page.locator("[data-side=before] [role=button]").first
    stage.press("Enter")
    expect(stage).to_have_attribute("aria-expanded", "true")
    expect(stage).to_be_focused()

    page.get_by_role("searchbox").fill("n4962")
    page.keyboard.press("Enter")
    for side in ("before", "after"):
        selected = page.locator(f"[data-side={side}] .selected")
        expect(selected).to_have_class(re.compile("transpose"))
        selected.locator("xpath=ancestor::*[@class='canvas']").scroll_into_view_if_needed()
        expect(selected).to_be_in_viewport()
    button(page, "Open all").first.click()
    assert page.locator("[data-side=before] [role=button]:not([aria-expanded])").count() == 5000


def test_the_graph_shows_times_and_the_table_leads_to_a_transposes_cause(page, tmp_path):
    times = [{"module": f"stage0.block2.op{n}", "before_ms": 3, "after_ms": 1} for n in (1, 2)]
    path = tmp_path / "report.html"
    path.write_text(report_page(make_report(modules=times), "net"), encoding="utf-8")
    page.goto(path.as_uri())
    for side, total in (("before", "6 ms"), ("after", "2 ms")):
        expect(page.locator(f"[data-side={side}] .time").first).to_have_text(total)
    page.get_by_role("region", name="Remaining transposes").get_by_role("link").first.click()
    selected = page.locator("[data-side=after] .selected")
    expect(selected).to_be_in_viewport()
    expect(selected).to_contain_text("aten.sort")
    expect(selected.locator(".time")).to_have_text("1 ms")
    expect(page.locator(".selection").last).to_contain_text("n12: aten.permute.default · aten.sort")


def test_nodes_take_their_groups_colour_and_never_overlap(page, tmp_path):
    nodes = [
        {"name": f"n{i}", "operator": "aten.add", "module": "twice" if i in (1, 2, 5, 6) else ""}
        | {"inputs": [f"n{i // 2}"] if i else [], "group": "npu" if i < 6 else "cpu"}
        for i in range(9)
    ]
    open_report(page, tmp_path, after=nodes)
    button(page, "Open all").last.click()
    assert [page.locator(f".canvas .hue-{hue}").count() for hue in (0, 1)] == [6, 3]
    boxes = [box.bounding_box() for box in page.locator(".canvas [class^=hue] .box").all()]
    for index, box in enumerate(boxes[1:], 1):
        assert box["y"] > boxes[index // 2]["y"]
        for other in boxes[:index]:
            assert abs(box["x"] - other["x"]) > 196 or abs(box["y"] - other["y"]) > 40
    page.get_by_label("Colour by").select_option("layout")
    assert page.locator(".canvas .hue-none").count() == 9
