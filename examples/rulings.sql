-- The tutorial's table: 300 made-up rulings. Row 299 is far too long for a model, and row 300 has no text yet.
CREATE TABLE rulings (id bigint PRIMARY KEY, body text);

INSERT INTO rulings
SELECT n, format(
    'The %s %s in case %s.',
    (ARRAY['Court of Appeal', 'District Court', 'High Court'])[n % 3 + 1],
    (ARRAY['upheld the fines', 'ordered a clinic to repay insurers', 'froze the assets of a fund', 'voided a tender'])[n % 4 + 1],
    n
)
FROM generate_series(1, 298) AS n;

INSERT INTO rulings VALUES
    (299, 'The High Court dismissed the claim. ' || repeat('The transcript goes on. ', 100000)),
    (300, NULL);
