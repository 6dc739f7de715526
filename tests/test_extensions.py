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
