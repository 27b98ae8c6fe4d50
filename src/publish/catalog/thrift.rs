//! Calls in Thrift's binary protocol, without frames, as the Hive Metastore takes them.

use std::collections::BTreeMap;
use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::net::TcpStream;

const VERSION: u32 = 0x8001_0000;
const CALL: u32 = 1;
const EXCEPTION: u32 = 3;
const MAX_DEPTH: usize = 64;

const STOP: u8 = 0;
const BOOL: u8 = 2;
const BYTE: u8 = 3;
const DOUBLE: u8 = 4;
const I16: u8 = 6;
const I32: u8 = 8;
const I64: u8 = 10;
const STRING: u8 = 11;
const STRUCT: u8 = 12;
const MAP: u8 = 13;
const SET: u8 = 14;
const LIST: u8 = 15;

/// A struct's values, by their ids.
pub type Fields = BTreeMap<i16, Value>;

/// Any value, so that a struct can be sent back with the fields that are not known here.
#[derive(Clone, PartialEq)]
pub enum Value {
    /// A number or a truth value: its type, and its bytes.
    Scalar(u8, Vec<u8>),
    Text(Vec<u8>),
    Struct(Fields),
    /// With the types of keys and values.
    Map([u8; 2], Vec<(Value, Value)>),
    /// With its own type and that of its items.
    List([u8; 2], Vec<Value>),
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl From<bool> for Value {
    fn from(truth: bool) -> Self {
        Self::Scalar(BOOL, vec![truth.into()])
    }
}

impl From<i16> for Value {
    fn from(number: i16) -> Self {
        Self::Scalar(I16, number.to_be_bytes().into())
    }
}

impl From<&BTreeMap<String, String>> for Value {
    fn from(map: &BTreeMap<String, String>) -> Self {
        Self::Map([STRING; 2], map.iter().map(|(key, value)| (key.as_str().into(), value.as_str().into())).collect())
    }
}

impl From<&[String]> for Value {
    fn from(texts: &[String]) -> Self {
        Self::List([LIST, STRING], texts.iter().map(|text| text.as_str().into()).collect())
    }
}

/// What a field that is not there reads as.
static ABSENT: Value = Value::Text(Vec::new());

impl Value {
    /// A struct with these fields.
    pub fn of<const N: usize>(fields: [(i16, Value); N]) -> Self {
        Self::Struct(fields.into())
    }

    /// A list of structs.
    pub fn structs(items: impl Iterator<Item = Self>) -> Self {
        Self::List([LIST, STRUCT], items.collect())
    }

    /// A struct's field. One that is missing is empty.
    pub fn field(&self, id: i16) -> &Self {
        if let Self::Struct(fields) = self { fields.get(&id).unwrap_or(&ABSENT) } else { &ABSENT }
    }

    /// Empty unless it is a string.
    pub fn text(&self) -> String {
        if let Self::Text(bytes) = self { String::from_utf8_lossy(bytes).into_owned() } else { String::new() }
    }

    /// Empty unless it is a list.
    pub fn items(&self) -> &[Self] {
        if let Self::List(_, items) = self { items } else { &[] }
    }

    /// Empty unless it is a map of strings.
    pub fn text_map(&self) -> BTreeMap<String, String> {
        let Self::Map(_, pairs) = self else { return BTreeMap::new() };
        pairs.iter().map(|(key, value)| (key.text(), value.text())).collect()
    }

    fn kind(&self) -> u8 {
        match self {
            Self::Scalar(kind, _) | Self::List([kind, _], _) => *kind,
            Self::Text(_) => STRING,
            Self::Struct(_) => STRUCT,
            Self::Map(..) => MAP,
        }
    }

    fn write(&self, out: &mut Vec<u8>) {
        let count = |length: usize| (length as u32).to_be_bytes();
        match self {
            Self::Scalar(_, bytes) => out.extend(bytes),
            Self::Text(bytes) => out.extend(count(bytes.len()).iter().chain(bytes)),
            Self::Struct(fields) => {
                for (id, value) in fields {
                    out.push(value.kind());
                    out.extend(id.to_be_bytes());
                    value.write(out);
                }
                out.push(STOP);
            }
            Self::Map(kinds, pairs) => {
                out.extend(kinds.iter().chain(&count(pairs.len())));
                pairs.iter().flat_map(|(key, value)| [key, value]).for_each(|part| part.write(out));
            }
            Self::List([_, kind], items) => {
                out.push(*kind);
                out.extend(count(items.len()));
                items.iter().for_each(|item| item.write(out));
            }
        }
    }
}

fn not_thrift() -> io::Error {
    io::Error::new(ErrorKind::InvalidData, "its answer is not in Thrift's binary protocol")
}

/// One connection, with one call at a time.
pub struct Connection(BufReader<TcpStream>);

impl Connection {
    /// The stream has its timeouts.
    pub fn new(stream: TcpStream) -> Self {
        Self(BufReader::new(stream))
    }

    /// The result is the field 0, and each of the method's exceptions has its own. `Err` has the server's message if
    /// it could not take the call at all.
    pub fn call(&mut self, method: &str, arguments: Value) -> io::Result<Result<Fields, String>> {
        let mut request = (VERSION | CALL).to_be_bytes().to_vec();
        Value::from(method).write(&mut request);
        request.extend([0; 4]);
        arguments.write(&mut request);
        self.0.get_mut().write_all(&request)?;
        let header = u32::from_be_bytes(self.array()?);
        if header & 0xFFFF_0000 != VERSION {
            return Err(not_thrift());
        }
        let (_method, _sequence) = (self.value(STRING, 0)?, self.value(I32, 0)?);
        match self.value(STRUCT, 0)? {
            failure if header == VERSION | EXCEPTION => Ok(Err(failure.field(1).text())),
            Value::Struct(fields) => Ok(Ok(fields)),
            _ => Err(not_thrift()),
        }
    }

    fn array<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.0.read_exact(&mut bytes).map(|()| bytes)
    }

    /// It takes no more memory than has arrived.
    fn bytes(&mut self, length: u32) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        let read = self.0.by_ref().take(length.into()).read_to_end(&mut bytes)?;
        if read == length as usize { Ok(bytes) } else { Err(ErrorKind::UnexpectedEof.into()) }
    }

    fn count(&mut self) -> io::Result<u32> {
        self.array().map(u32::from_be_bytes)
    }

    fn value(&mut self, kind: u8, depth: usize) -> io::Result<Value> {
        Ok(match kind {
            _ if depth > MAX_DEPTH => return Err(not_thrift()),
            BOOL | BYTE => Value::Scalar(kind, self.bytes(1)?),
            I16 => Value::Scalar(kind, self.bytes(2)?),
            I32 => Value::Scalar(kind, self.bytes(4)?),
            I64 | DOUBLE => Value::Scalar(kind, self.bytes(8)?),
            STRING => Value::Text(self.count().and_then(|length| self.bytes(length))?),
            STRUCT => {
                let mut fields = Fields::new();
                while let [kind @ 1..=u8::MAX] = self.array()? {
                    fields.insert(i16::from_be_bytes(self.array()?), self.value(kind, depth + 1)?);
                }
                Value::Struct(fields)
            }
            MAP => {
                let (kinds @ [key, value], count) = (self.array()?, self.count()?);
                let pair = |_| Ok((self.value(key, depth + 1)?, self.value(value, depth + 1)?));
                Value::Map(kinds, (0..count).map(pair).collect::<io::Result<_>>()?)
            }
            LIST | SET => {
                let ([item], count) = (self.array()?, self.count()?);
                Value::List([kind, item], (0..count).map(|_| self.value(item, depth + 1)).collect::<io::Result<_>>()?)
            }
            _ => return Err(not_thrift()),
        })
    }
}
