SELECT l.id, r.id AS other
FROM a l FULL JOIN a r ON l.g = r.g AND r.seen > l.seen - INTERVAL '20 minutes' AND r.seen <= l.seen + INTERVAL '5 minutes'
