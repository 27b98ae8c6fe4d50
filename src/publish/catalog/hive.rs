//! A client of the Hive Metastore, from version 2.3 on. Field ids are those of `hive_metastore.thrift`.

use std::io::{self, ErrorKind};
use std::net::{TcpStream, ToSocketAddrs};
use std::time::Duration;

use percent_encoding::percent_decode_str;

use super::entry::{Columns, Entry, METADATA_LOCATION, Parameters, Partition, StorageDescriptor};
use super::metastore::Metastore;
use super::thrift::{Connection, Fields, Value};
use crate::base::error::{Error, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const CALL_TIMEOUT: Duration = Duration::from_secs(120);
const PARTITIONS_IN_CALL: usize = 500;
/// Under Hive 2's name and the later one. It compares columns by their places, so a dropped one would be refused.
const TYPE_CHECKS: [&str; 2] =
    ["hive.metastore.disallow.incompatible.col.type.changes", "metastore.disallow.incompatible.col.type.changes"];

/// One connection, for one database.
pub struct Hive {
    connection: Connection,
    address: String,
    database: String,
    /// The table that was last asked for, as the server has it.
    fetched: Value,
}

fn connect(address: &str) -> io::Result<TcpStream> {
    let mut tries = address.to_socket_addrs()?.map(|address| TcpStream::connect_timeout(&address, CONNECT_TIMEOUT));
    let first = tries.next().ok_or(ErrorKind::NotFound)?;
    let stream = first.or_else(|error| tries.find_map(Result::ok).ok_or(error))?;
    stream.set_read_timeout(Some(CALL_TIMEOUT))?;
    stream.set_write_timeout(Some(CALL_TIMEOUT))?;
    Ok(stream)
}

fn columns_value(columns: &Columns) -> Value {
    let column =
        |(name, ty): &(String, String)| Value::of([(1, name.as_str().into()), (2, ty.as_str().into()), (3, "".into())]);
    Value::structs(columns.iter().map(column))
}

fn columns_of(list: &Value) -> Columns {
    list.items().iter().map(|column| (column.field(1).text(), column.field(2).text())).collect()
}

fn storage_value(storage: &StorageDescriptor, location: &str) -> Value {
    let serde = Value::of([(2, storage.serde.as_str().into()), (3, (&storage.serde_parameters).into())]);
    let mut fields = Fields::from([
        (1, columns_value(&storage.columns)),
        (3, storage.input_format.as_str().into()),
        (4, storage.output_format.as_str().into()),
        (7, serde),
    ]);
    fields.extend((!location.is_empty()).then(|| (2, location.into())));
    Value::Struct(fields)
}

impl Hive {
    /// To the first of the addresses that takes a connection.
    pub fn connect(addresses: &[String], database: &str) -> Result<Self> {
        let mut failures = Vec::new();
        for address in addresses {
            let stream = match connect(address) {
                Ok(stream) => stream,
                Err(error) => {
                    failures.push(format!("{address}: {error}"));
                    continue;
                }
            };
            let (address, database) = (address.clone(), database.to_owned());
            let mut hive = Self { connection: Connection::new(stream), address, database, fetched: Value::of([]) };
            for setting in TYPE_CHECKS {
                // A server knows only one of them.
                hive.call_unless("setMetaConf", Value::of([(1, setting.into()), (2, "false".into())]), 1)?;
            }
            return Ok(hive);
        }
        Err(Error::Unavailable(format!("the metastore does not answer at {}", failures.join(", or at "))))
    }

    /// `None` if the method throws the exception with the id `expected`.
    fn call_unless(&mut self, method: &str, arguments: Value, expected: i16) -> Result<Option<Value>> {
        let address = &self.address;
        let refused = |why: String| Error::Refused(format!("the metastore at {address} has refused {method}: {why}"));
        let silent = |error: io::Error| {
            let is_hang_up = matches!(error.kind(), ErrorKind::UnexpectedEof | ErrorKind::InvalidData);
            let hint = if is_hang_up { "; it must take Thrift without SASL, TLS or frames" } else { "" };
            Error::Unavailable(format!("the metastore at {address} has not answered {method}: {error}{hint}"))
        };
        match self.connection.call(method, arguments).map_err(silent)?.map_err(refused)?.pop_first() {
            None => Ok(Some(Value::of([]))),
            Some((0, result)) => Ok(Some(result)),
            Some((id, _)) if id == expected => Ok(None),
            Some((_, exception)) => Err(refused(exception.field(1).text())),
        }
    }

    fn call(&mut self, method: &str, arguments: Value) -> Result<Value> {
        Ok(self.call_unless(method, arguments, 0)?.unwrap_or(Value::of([])))
    }

    /// The arguments of a call about one table.
    fn about<const N: usize>(&self, table: &str, more: [(i16, Value); N]) -> Value {
        Value::Struct([(1, self.database.as_str().into()), (2, table.into())].into_iter().chain(more).collect())
    }

    fn table_fields(&self, name: &str, entry: &Entry) -> Fields {
        let kind = if entry.storage.location.is_empty() { "VIRTUAL_VIEW" } else { "EXTERNAL_TABLE" };
        Fields::from([
            (1, name.into()),
            (2, self.database.as_str().into()),
            (7, storage_value(&entry.storage, &entry.storage.location)),
            (8, columns_value(&entry.partition_keys)),
            (9, (&entry.parameters).into()),
            (12, kind.into()),
        ])
    }
}

impl Metastore for Hive {
    fn has_database(&mut self) -> Result<bool> {
        Ok(self.call_unless("get_database", Value::of([(1, self.database.as_str().into())]), 1)?.is_some())
    }

    fn create_database(&mut self) -> Result<()> {
        let database = Value::of([(1, self.database.as_str().into()), (4, (&Parameters::new()).into())]);
        self.call_unless("create_database", Value::of([(1, database)]), 1).map(drop)
    }

    fn table(&mut self, name: &str) -> Result<Option<Entry>> {
        let request = Value::of([(1, self.about(name, []))]);
        let Some(result) = self.call_unless("get_table_req", request, 2)? else { return Ok(None) };
        self.fetched = result.field(1).clone();
        let (table, storage) = (&self.fetched, self.fetched.field(7));
        let storage = StorageDescriptor {
            columns: columns_of(storage.field(1)),
            location: storage.field(2).text(),
            input_format: storage.field(3).text(),
            output_format: storage.field(4).text(),
            serde: storage.field(7).field(2).text(),
            serde_parameters: storage.field(7).field(3).text_map(),
        };
        Ok(Some(Entry { storage, partition_keys: columns_of(table.field(8)), parameters: table.field(9).text_map() }))
    }

    fn create_table(&mut self, name: &str, entry: &Entry) -> Result<()> {
        let mut table = self.table_fields(name, entry);
        table.insert(3, "lakerace".into());
        self.call("create_table", Value::of([(1, Value::Struct(table))])).map(drop)
    }

    fn update_table(&mut self, name: &str, entry: &Entry) -> Result<()> {
        let mut context = Parameters::from([("DO_NOT_UPDATE_STATS".into(), "true".into())]);
        if !entry.partition_keys.is_empty() && columns_of(self.fetched.field(7).field(1)) != entry.storage.columns {
            context.insert("CASCADE".into(), "true".into());
        }
        // Newer servers then refuse the call if another has committed meanwhile.
        if let Some(earlier) = self.fetched.field(9).text_map().remove(METADATA_LOCATION) {
            context.insert("expected_parameter_key".into(), METADATA_LOCATION.into());
            context.insert("expected_parameter_value".into(), earlier);
        }
        let mut table = if let Value::Struct(fields) = &self.fetched { fields.clone() } else { Fields::new() };
        table.extend(self.table_fields(name, entry));
        let arguments = self.about(name, [(3, Value::Struct(table)), (4, Value::of([(1, (&context).into())]))]);
        self.call("alter_table_with_environment_context", arguments).map(drop)
    }

    fn drop_table(&mut self, name: &str) -> Result<()> {
        self.call_unless("drop_table", self.about(name, [(3, false.into())]), 1).map(drop)
    }

    fn partitions(&mut self, table: &str) -> Result<Vec<Vec<String>>> {
        let names = self.call("get_partition_names", self.about(table, [(3, (-1i16).into())]))?;
        let value =
            |pair: &str| percent_decode_str(pair.split_once('=').unwrap_or_default().1).decode_utf8_lossy().into();
        Ok(names.items().iter().map(|name| name.text().split('/').map(value).collect()).collect())
    }

    fn add_partitions(&mut self, table: &str, storage: &StorageDescriptor, partitions: &[&Partition]) -> Result<()> {
        for some in partitions.chunks(PARTITIONS_IN_CALL) {
            let partition = |own: &&Partition| {
                Value::of([
                    (1, own.values[..].into()),
                    (2, self.database.as_str().into()),
                    (3, table.into()),
                    (6, storage_value(storage, &own.location)),
                    (7, (&Parameters::new()).into()),
                ])
            };
            let (unless_there, wants_result) = ((4, true.into()), (5, false.into()));
            let request =
                self.about(table, [(3, Value::structs(some.iter().map(partition))), unless_there, wants_result]);
            self.call("add_partitions_req", Value::of([(1, request)]))?;
        }
        Ok(())
    }

    fn drop_partitions(&mut self, table: &str, partitions: &[&Vec<String>]) -> Result<()> {
        for values in partitions {
            self.call_unless("drop_partition", self.about(table, [(3, values[..].into()), (4, false.into())]), 1)?;
        }
        Ok(())
    }
}
