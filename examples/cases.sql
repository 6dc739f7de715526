-- A table for tasks.py. The cases are made up.
CREATE TABLE cases (id bigint PRIMARY KEY, title text NOT NULL, body text);

INSERT INTO cases VALUES
    (1, 'Billing fraud at a clinic', 'The District Court found that a clinic had billed insurers for scans that it never performed, and ordered it to repay them.'),
    (2, 'A fund that paid old investors with new money', 'The High Court froze the assets of a fund whose returns came only from later deposits.'),
    (3, 'Rigged road tenders', 'The Court of Appeal upheld fines on three builders who had agreed in advance who would win each tender.'),
    (4, 'Withdrawn', 'Case withdrawn.'),
    (5, 'Not yet filed', NULL);
