# One change log, kept in three ways: every version, the last row with a mark, and each change as a row.
warehouse: lake

sources:
  accounts:
    type: files
    path: data/accounts.jsonl
    format: debezium-json
    schema: {id: bigint, tier: string, region: string, card_number: string}

tables:
  account_versions:
    from: accounts
    select: [id, tier, region]
    key: [id]
    history: true
  accounts:
    from: accounts
    select: [id, tier, region]
    columns: {changed_at: _source.time}
    key: [id]
    deletes: mark
  account_changes:
    from: accounts
    select: [id, tier]
    columns: {op: _source.op, changed_at: _source.time}
    operation: insert
    deletes: mark
