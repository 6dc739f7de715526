"""What a package needs to build on the fleet: its own tables, its own secrets, and failing a row for good."""

APP = """
from enrich_fleet import Reject, secret
password = secret("SHOP_PASSWORD")

@fleet.on_migrate
async def create(connection):
    await connection.execute("CREATE TABLE IF NOT EXISTS orders (id int)")

@fleet.task("order")
async def order(job):
    async with fleet.connection() as connection:
        await connection.execute("INSERT INTO orders VALUES (1)")
    raise Reject(f"the shop refused {password}")
"""


async def test_an_app_migrates_its_table_hides_its_secret_and_rejects_a_row(rig):
    (rig.folder / "password").write_text("open-sesame\n")
    rig.app(APP)
    rig.set(SHOP_PASSWORD_FILE=rig.folder / "password")
    await rig.cli("migrate")
    assert await rig.value("SELECT count(*) FROM orders") == 0
    await rig.cli("enqueue", "order", "1")
    rig.fleet()
    await rig.reaches(dead=1)
    assert await rig.ledger("attempts, cause, error") == [(1, "rejected_by_handler", "the shop refused ***")]
    assert await rig.value("SELECT count(*) FROM orders") == 1


async def test_what_an_app_leaves_on_a_connection_does_not_reach_the_next_job(rig):
    rig.app("""
        LEAVE = "SET TIME ZONE 'Asia/Tokyo'; SELECT pg_advisory_lock(7); CREATE TEMP TABLE scratch ()"

        @fleet.task("careless", source=Table("events", "at", ["at"]))
        async def careless(job):
            job.on_commit(lambda connection: connection.execute(LEAVE))
            async with fleet.connection() as connection:
                zone = await connection.fetchval("SHOW TimeZone")
                await connection.execute(LEAVE + "; SET ROLE pg_monitor")
            return zone
    """)
    await rig.sql("CREATE TABLE events AS SELECT to_timestamp(n) AS at FROM generate_series(1, 20) n")
    rig.fleet(PREFETCH=1)
    await rig.reaches(done=20)
    assert await rig.rows("SELECT DISTINCT result FROM enrich.careless") == [('"UTC"',)]
    assert await rig.charged() == 0
