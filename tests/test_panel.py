"""The panel in headless Chromium, against a running fleet."""

import asyncio
import re
import shutil

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Site
from console import TOKEN, Link, dead_rows, start_console
from playwright.async_api import async_playwright, expect
from rig import until

from loadtest.model_server import failure

CHROMIUM = shutil.which("chromium")
FLAGS = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
PHONE = {"width": 360, "height": 740}
MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
LANES = f"""
fleet.llm_task("facts", source=docs, prompt="{{body}}", output=Facts, lane="extraction")
@fleet.task("broken")
async def broken(job): raise ValueError({MARKUP!r})
@fleet.task("quiet", lane="research")
async def quiet(job): pass
"""

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")
expect.set_options(timeout=60_000)  # it only ends a test that is already lost


@pytest.fixture
async def browser():
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=CHROMIUM, args=[*FLAGS.split(), "--disable-sync"])
        yield browser
        await browser.close()


@pytest.fixture
async def page(browser):
    """Fails the test on a script error, a breach of the content policy, or a request to anywhere else."""
    page = await browser.new_page()
    faults, page.requested = [], []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda said: said.type != "error" or "Failed to load" in said.text or faults.append(said.text))
    page.on("request", lambda request: page.requested.append(request.url))
    yield page
    assert faults == []
    assert {url.split("/")[2] for url in page.requested} == {page.url.split("/")[2]}


def row(page, section, name):
    return page.locator(f'#{section} [data-row="{name}"]')


def cell(within, title):
    return within.locator(f'[data-title="{title}"]').first


def tile(page, title):
    return page.locator(f'[data-tile="{title}"]')


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


async def fits(page):
    return await page.locator("html").evaluate(
        "html => [html, ...html.querySelectorAll('.scroll')].every(box => box.scrollWidth <= box.clientWidth)"
    )


async def test_a_busy_fleet_is_shown_and_steered(rig, page):
    rig.app(LANES)
    rig.set(PREFETCH=4, LLM_MAX_IN_FLIGHT=2, LEASE_S=30)
    await rig.docs(100)
    opened = rig.gate(lambda call: int(call.prompt.split()[1]) > 10)
    await page.goto(await start_console(rig))
    await expect(page.get_by_role("alert")).to_contain_text("enrich migrate")
    await rig.cli("migrate", ENRICH_APP="")
    await expect(page.locator("#tasks")).to_contain_text("No task is registered")
    await expect(page.get_by_role("alert")).to_be_empty()

    rig.fleet()
    facts, lane = row(page, "tasks", "facts"), row(page, "lanes", "extraction")
    await expect(tile(page, "Calls in flight")).to_contain_text("2 of 2limited by the cap")
    await expect(facts).to_contain_text("Waits on: a free permit: the cap is 2")
    await expect(cell(lane, "Done")).to_have_text("10")

    async def depth_is_the_brokers():
        ready = await rig.depth("enrich.facts")
        places = lane, facts, facts.locator('[data-queue="enrich.facts"]')
        shown = [[await cell(place, title).inner_text() for title in ("Ready", "Unacked")] for place in places]
        return 0 < ready < 90 and shown == [[str(ready), str(90 - ready)]] * 3

    await until(depth_is_the_brokers)
    await expect(cell(row(page, "lanes", "research"), "Ready")).to_have_text("0")
    await expect(cell(lane, "Time left")).to_have_text(re.compile(r"\d+ (s|min)"))
    await expect(tile(page, "Time to finish")).to_contain_text("90 rows left")
    await expect(page.locator("#replicas")).to_contain_text("1 runner and 1 scheduler live")
    await page.reload()
    await expect(lane.locator(".line")).to_have_attribute("d", re.compile(r"(L[^LM]+){2}"))

    await button(page, "Pause facts").dblclick()
    await expect(facts.locator(".badge")).to_have_text("paused")
    assert await rig.value("SELECT paused_by = 'operator' FROM enrich.tasks WHERE name = 'facts'")
    await button(page, "Resume facts").click()
    await expect(facts.locator(".badge")).to_have_count(0)
    opened.set()
    await expect(tile(page, "Time to finish")).to_contain_text("Done")
    await expect(tile(page, "Calls in flight")).to_contain_text("idle: no work")


async def test_errors_keys_and_the_models_words_stay_text(rig, page):
    rig.app(LANES)
    await rig.docs(3)

    async def refuse(call):
        return failure(401, MARKUP)

    rig.model.script = refuse
    await rig.cli("enqueue", "broken", MARKUP + "x" * 500)
    rig.fleet()
    await page.set_viewport_size(PHONE)
    await page.goto(await start_console(rig))
    await expect(page.locator("#holds")).to_contain_text(re.compile(f"on hold.*{re.escape(MARKUP)}"))
    await expect(row(page, "tasks", "facts")).to_contain_text(MARKUP)
    await expect(tile(page, "Time to finish")).to_contain_text("Stalled")
    dead = row(page, "dead", "broken handler_error")
    await dead.get_by_text(f"ValueError: {MARKUP}").click()
    await expect(dead.locator("code")).to_have_text(MARKUP + "x" * 500)
    await expect(cell(row(page, "lanes", "enrichment"), "DLQ")).to_have_text("1")
    assert await page.locator("main img, main b").count() == 0
    assert await fits(page)
    await expect(page.locator("#connections")).not_to_have_text(await page.locator("#connections").text_content())
    await expect(dead.locator("code")).to_be_visible()  # a refresh closes nothing


async def test_replay_asks_first_and_takes_only_what_was_chosen(rig, page):
    await rig.docs(9)
    url, _ = await asyncio.gather(start_console(rig), rig.cli("migrate"))
    await dead_rows(rig, [1, 2], "timeout")
    await dead_rows(rig, [3], "timeout", replays=3)
    await dead_rows(rig, [4], "invalid_answer")
    await page.goto(url)
    dialog = page.get_by_role("dialog")
    await button(page, "Replay all").click()
    await expect(dialog).to_contain_text("3 rows of all tasks")
    await button(dialog, "Cancel").click()
    await button(page, "Replay timeout of facts").click()
    assert await rig.states() == {"dead": 4}
    await button(dialog, "Replay").click()
    await expect(page.get_by_role("status")).to_contain_text("Replayed 2 rows.")
    await expect(cell(row(page, "dead", "facts timeout"), "Rows")).to_have_text("1")
    assert await rig.ledger("target_key", "state = 'dead'") == [("3",), ("4",)]
    await expect(page.locator("#holds")).to_contain_text("No runner is live.")

    await button(page, "Replay all").click()
    await dialog.get_by_label("DLQ_MAX_REPLAYS").check()
    await button(dialog, "Replay").click()
    await expect(page.locator("#dead")).to_contain_text("None.")
    assert await rig.states() == {"queued": 4}


async def test_workers_schedules_and_what_a_task_waits_for(rig, page):
    rig.app("""
        fleet.llm_task("facts", source=docs, prompt="{body}", output=Facts)
        fleet.llm_task("later", after="facts", prompt="{after.summary}")
        fleet.task("sync", lane="connectors")(asyncio.sleep)
        fleet.task("ask", lane="queries")(asyncio.sleep)
        async def tidy(): pass
        fleet.schedule("tidy", tidy, cron="0 0 1 1 *")
    """)
    await rig.docs(9)
    opened = rig.gate()
    await rig.cli("migrate")
    await rig.cli("budget", "facts", 1)
    rig.fleet(PREFETCH=6)
    await page.goto(await start_console(rig))
    lane, facts, later = row(page, "workers", "enrichment"), row(page, "tasks", "facts"), row(page, "tasks", "later")
    await expect(lane).to_contain_text("the memory_gen cap: that pool may hold 3 workers")
    for group in lane, row(page, "workers", "pool memory_gen"):
        await expect(group.locator(".num")).to_contain_text(["6", "3"])
    await expect(page.locator('#workers [data-title="Budget"]')).to_have_text(["floor 1", "cap 3"])
    await expect(tile(page, "Calls in flight")).to_contain_text("limited by 3 of 6 workers")
    await expect(page.locator("#workers h2")).to_contain_text("6, with 1 hot spare")
    await expect(cell(later, "Awaiting")).to_have_text("9")
    await expect(cell(later, "Not sent")).to_have_text("0")

    opened.set()
    await expect(facts.locator(".badge")).to_have_text("paused: budget")
    await expect(facts).to_contain_text(re.compile(r"its token budget is spent.*Budget: \d+ of 1 token spent"))
    await rig.sql("UPDATE enrich.task_state SET version = 'old' WHERE task = 'facts' AND target_key = '1'")
    await expect(facts).to_contain_text("1 stale result;")

    tidy = row(page, "schedules", "tidy")
    await button(page, "Pause schedule tidy").click()
    await expect(cell(tidy, "Next")).to_have_text("paused")
    await button(page, "Run tidy now").click()
    await expect(cell(tidy, "Last tick")).to_have_text(re.compile(r"\d+ s ago done"))
    await button(page, "Resume schedule tidy").click()
    await expect(cell(tidy, "Next")).to_have_text(re.compile(r"in \d+"))

    assert not any("api/profile" in url for url in page.requested)
    await page.get_by_label("Group by").select_option("task")
    await expect(cell(row(page, "profile", "facts"), "Cost")).to_have_text("unknown")
    await expect(cell(row(page, "profile", "facts"), "Tokens")).to_have_text(re.compile(r"^[1-9]\d*$"))
    for width in 360, 1000, 1280:
        await page.set_viewport_size({"width": width, "height": 800})
        assert await fits(page), width


async def test_why_answers_for_a_typed_key_and_for_a_dead_rows(rig, page):
    rig.app(LANES)
    await rig.docs(1)
    await rig.cli("enqueue", "broken", key := f"a/../b?\n&{MARKUP}")
    rig.fleet()
    await page.set_viewport_size(PHONE)
    await page.goto(await start_console(rig))
    why, dead = page.locator("#why"), row(page, "dead", "broken handler_error")
    await dead.locator("summary").click()
    await dead.locator("code").click()
    await expect(why.locator(".badge")).to_have_text("dead")
    assert await why.locator(".answer code").text_content() == key
    await expect(why.locator("tbody")).to_contain_text([MARKUP] * 3)
    await rig.sql("""INSERT INTO enrich.tasks (name, lane, lane_rules)
                     SELECT 'added', lane, lane_rules FROM enrich.tasks LIMIT 1""")
    await expect(why.locator("option")).to_have_count(4)
    assert await why.get_by_label("Task").input_value() == "broken"
    assert await page.locator("main img, main b").count() == 0
    assert await fits(page)

    await rig.reaches(done=1, dead=1)
    await why.get_by_label("Task").select_option("facts")
    for typed, shown in ("1", '"summary": "doc 1"'), ("2", "no such row"), ("x" * 2001, "over the limit"):
        await why.get_by_label("Key").fill(typed)
        await page.keyboard.press("Enter")
        await expect(why).to_contain_text(shown)


async def test_a_large_fleet_fits_any_screen_in_light_and_dark(rig, page):
    rig.app('for n in range(50): fleet.task(f"{n:02}" + "m" * 46, lane=("maint", "research")[n % 2])(asyncio.sleep)')
    url, _ = await asyncio.gather(start_console(rig), rig.cli("migrate"))
    await rig.sql("""INSERT INTO enrich.replicas (id, role, name, version, settings, tasks, versions, lease_s)
                     SELECT gen_random_uuid(), 'runner', repeat('host', 12) || n, '0.1.0',
                            '{"prefetch": 2, "llm_max_in_flight": 8}', '{}', '{}', 3600
                     FROM generate_series(1, 20) n""")
    await page.goto(url)
    await expect(page.locator("#tasks tbody")).to_have_count(50)
    await expect(page.locator("#replicas tbody")).to_have_count(20)
    await button(page, "Show queues").click()
    await expect(page.locator("[data-queue]")).to_have_count(150)
    for width in 360, 768, 1000, 1280, 1920:
        await page.set_viewport_size({"width": width, "height": 800})
        assert await fits(page), width
    await page.get_by_label("Filter tasks").press_sequentially("07M")
    await expect(page.locator("#tasks tbody")).to_have_count(1)
    await expect(page.get_by_label("Filter tasks")).to_be_focused()
    for scheme, background in ("light", "rgb(244, 245, 247)"), ("dark", "rgb(15, 18, 23)"):
        await page.emulate_media(color_scheme=scheme)
        await expect(page.locator("body")).to_have_css("background-color", background)


async def test_the_token_is_asked_for_once_and_stays_out_of_urls(rig, page):
    await rig.docs(1)
    url, _ = await asyncio.gather(start_console(rig, CONSOLE_TOKEN=TOKEN), rig.cli("migrate"))
    await page.goto(url)
    for typed, shown in ("guess", "The token is wrong."), (f" {TOKEN} ", "facts"):
        await page.get_by_label("CONSOLE_TOKEN").fill(typed)
        assert await page.locator("#tasks").count() == 0
        await page.keyboard.press("Enter")
        await expect(page.locator("body")).to_contain_text(shown)
    await page.get_by_role("link", name="API").click()
    await expect(page.locator("main")).to_contain_text(re.compile("POST /api/dlq/replay.*dry_run"))
    await page.set_viewport_size(PHONE)
    assert await fits(page)
    assert TOKEN not in " ".join(page.requested) + str(await page.context.cookies())


async def test_another_site_in_the_browser_cannot_drive_read_or_frame_it(rig, browser):
    await rig.docs(1)
    url, _ = await asyncio.gather(start_console(rig), rig.cli("migrate"))
    pause = f"{url}/api/tasks/facts/pause"

    async def elsewhere(request):
        html = f'<iframe src="{url}/"></iframe><form method="post" action="{pause}"><button>Go</button></form>'
        return web.Response(text=html, content_type="text/html")

    app = web.Application()
    app.router.add_get("/", elsewhere)
    async with Site(app, host="127.0.0.1") as site:
        page = await browser.new_page()
        async with page.expect_console_message(lambda said: "frame-ancestors" in said.text):
            await page.goto(str(site.make_url("/")))
        attempt = "([url, options]) => fetch(url, options).then(reply => reply.text(), () => 'blocked')"
        assert await page.evaluate(attempt, [f"{url}/api/status", {}]) == "blocked"
        await page.evaluate(attempt, [pause, {"method": "POST", "mode": "no-cors"}])
        await button(page, "Go").click()
        await expect(page.locator("body")).to_contain_text("The request came from another site.")
    assert await rig.value("SELECT paused_by IS NULL FROM enrich.tasks")


async def test_each_outage_is_named_and_the_panel_recovers_by_itself(rig, page):
    await rig.docs(7)
    async with Link(rig.env["DATABASE_URL"]) as postgres, Link(rig.env["AMQP_URL"]) as rabbitmq:
        urls = {"DATABASE_URL": postgres.url, "AMQP_URL": rabbitmq.url}
        await rig.cli("enqueue", "facts", "--all")
        await rig.depth_reaches("enrich.facts", 7)
        url = await start_console(rig, **urls)
        await page.goto(url)
        alert, ready = page.get_by_role("alert"), cell(row(page, "tasks", "facts"), "Ready")
        await expect(ready).to_have_text("7")

        postgres.cut()
        await expect(alert).to_contain_text(re.compile("The database cannot be read.*The figures below are from"))
        await expect(ready).to_have_text("7")
        await expect(button(page, "Pause facts")).to_be_disabled()
        postgres.mend()
        await expect(alert).to_be_empty()

        rabbitmq.cut()
        await expect(alert).to_contain_text("The broker cannot be reached.")
        await expect(ready).to_have_text("–")
        await expect(tile(page, "Ready")).to_contain_text("peak 7")
        await button(page, "Pause facts").click()
        await expect(button(page, "Resume facts")).to_be_enabled()
        rabbitmq.mend()
        await expect(ready).to_have_text("7")

        assert await rig.console.stop() == 0
        await expect(alert).to_contain_text("The console is not answering.")
        rig.start("serve", "--port", url.rpartition(":")[2])
        await expect(alert).to_be_empty()
