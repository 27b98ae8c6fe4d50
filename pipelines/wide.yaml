# One wide table, whose columns two streams fill, each in its own order.
warehouse: lake

sources:
  accounts:
    type: files
    path: data/accounts.jsonl
    format: debezium-json
    schema: {id: bigint, tier: string}
  scores:
    type: files
    path: data/scores.jsonl
    format: json
    schema: {account_id: bigint, score: int, scored_on: date}

tables:
  account_profiles:
    merge: partial
    key: [id]
    from:
      - accounts
      - from: scores
        columns: {id: account_id, account_id: null}
        ordering: scored_on
