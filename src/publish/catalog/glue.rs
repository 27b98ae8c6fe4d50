//! A client of the AWS Glue Data Catalog.

use object_store::aws::{AwsAuthorizer, AwsCredentialProvider};
use object_store::client::HttpRequest;
use reqwest::Client;
use reqwest::header::{CONTENT_TYPE, HeaderValue};
use serde_json::{Value, json};

use super::entry::{Columns, Entry, Partition, StorageDescriptor};
use super::http::{self, items};
use super::metastore::Metastore;
use crate::base::error::{Error, Result};
use crate::storage::{AwsAccount, block_on};

/// The most partitions that one request may create or update, and delete.
const WRITE_BATCH: usize = 100;
const DELETE_BATCH: usize = 25;
const NOT_FOUND: &str = "EntityNotFoundException";
const EXISTS: &str = "AlreadyExistsException";
/// These pass by themselves.
const PASSING: [&str; 4] =
    ["ThrottlingException", "ConcurrentModificationException", "OperationTimeoutException", "InternalServiceException"];
/// What an update keeps of a table, beside its parameters. Glue refuses some of the other fields that it gives.
const KEPT_FIELDS: [&str; 3] = ["Description", "Owner", "Retention"];

/// Where Glue is, and whose.
pub struct GlueOptions {
    pub endpoint: String,
    pub region: String,
    /// An AWS account's id. `None` is that of the credentials.
    pub catalog_id: Option<String>,
    pub account: AwsAccount,
}

/// For one database.
pub struct Glue {
    client: Client,
    endpoint: String,
    region: String,
    catalog_id: Option<String>,
    credentials: AwsCredentialProvider,
    database: String,
    /// The table that was last asked for, as Glue has it.
    fetched: Value,
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

fn columns_json(columns: &Columns) -> Value {
    columns.iter().map(|(name, ty)| json!({"Name": name, "Type": ty})).collect()
}

fn columns_of(list: &Value) -> Columns {
    items(list).iter().map(|column| (text(&column["Name"]), text(&column["Type"]))).collect()
}

fn storage_json(storage: &StorageDescriptor, location: &str) -> Value {
    let columns = columns_json(&storage.columns);
    if location.is_empty() {
        return json!({"Columns": columns});
    }
    json!({
        "Columns": columns,
        "Location": location,
        "InputFormat": storage.input_format,
        "OutputFormat": storage.output_format,
        "SerdeInfo": {"SerializationLibrary": storage.serde, "Parameters": storage.serde_parameters},
    })
}

fn table_input(name: &str, entry: &Entry) -> Value {
    json!({
        "Name": name,
        "TableType": "EXTERNAL_TABLE",
        "StorageDescriptor": storage_json(&entry.storage, &entry.storage.location),
        "PartitionKeys": columns_json(&entry.partition_keys),
        "Parameters": entry.parameters,
    })
}

fn partition_input(storage: &StorageDescriptor, partition: &Partition) -> Value {
    json!({"Values": partition.values, "StorageDescriptor": storage_json(storage, &partition.location)})
}

impl Glue {
    /// It asks for nothing yet, not even for credentials.
    pub fn new(options: &GlueOptions, database: &str) -> Result<Self> {
        Ok(Self {
            client: http::client(std::iter::once(&options.endpoint))?,
            endpoint: options.endpoint.clone(),
            region: options.region.clone(),
            catalog_id: options.catalog_id.clone(),
            credentials: options.account.credentials()?,
            database: database.to_owned(),
            fetched: Value::Null,
        })
    }

    fn signed(&self, action: &str, body: String) -> Result<reqwest::RequestBuilder> {
        let provider = self.credentials.clone();
        let credential = block_on(async move { provider.get_credential().await }).map_err(Error::internal)?;
        let lacking =
            |_| Error::Unavailable("there are no credentials for Glue; give them as for S3, in `storage`".into());
        let credential = credential.map_err(lacking)?;
        let mut request = HttpRequest::new(body.clone().into());
        *request.method_mut() = reqwest::Method::POST;
        *request.uri_mut() = self.endpoint.parse().map_err(Error::internal)?;
        let target = HeaderValue::try_from(format!("AWSGlue.{action}")).map_err(Error::internal)?;
        request.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/x-amz-json-1.1"));
        request.headers_mut().insert("x-amz-target", target);
        AwsAuthorizer::new(&credential, "glue", &self.region)
            .try_authorize(&mut request, None)
            .map_err(Error::internal)?;
        Ok(self.client.post(&self.endpoint).headers(request.headers().clone()).body(body))
    }

    fn failure(&self, action: &str, code: &str, message: &Value) -> Error {
        let text = format!("Glue at {} has refused {action}: {code}: {}", self.endpoint, text(message));
        match code {
            _ if PASSING.contains(&code) => Error::Unavailable(text),
            "AccessDeniedException" => {
                Error::Refused(format!("{text}; grant glue:{action} on the database and its tables"))
            }
            _ => Error::Refused(text),
        }
    }

    /// `None` if it fails with the `expected` error, which is no failure of a batch's items either.
    fn call_unless(&self, action: &str, mut body: Value, expected: &str) -> Result<Option<Value>> {
        if let Some(id) = &self.catalog_id {
            body["CatalogId"] = id.as_str().into();
        }
        let server = format!("Glue at {}", self.endpoint);
        let reply = http::send(&server, self.signed(action, body.to_string())?)?;
        if reply.is_success() {
            let mut details = items(&reply.body["Errors"]).iter().map(|error| &error["ErrorDetail"]);
            return match details.find(|detail| detail["ErrorCode"] != expected) {
                Some(detail) => Err(self.failure(action, &text(&detail["ErrorCode"]), &detail["ErrorMessage"])),
                None => Ok(Some(reply.body)),
            };
        }
        let message = reply.body.get("Message").unwrap_or(&reply.body["message"]);
        match text(&reply.body["__type"]).rsplit('#').next().unwrap_or_default() {
            "" => Err(Error::Unavailable(format!("{server} answers {action} with HTTP {}", reply.status))),
            code if code == expected => Ok(None),
            code => Err(self.failure(action, code, message)),
        }
    }

    fn call(&self, action: &str, body: Value) -> Result<Value> {
        Ok(self.call_unless(action, body, "")?.unwrap_or_default())
    }

    fn list_partitions(&self, table: &str) -> Result<Vec<Partition>> {
        let mut request = json!({"DatabaseName": self.database, "TableName": table, "ExcludeColumnSchema": true});
        let mut all = Vec::new();
        loop {
            let page = self.call("GetPartitions", request.clone())?;
            all.extend(items(&page["Partitions"]).iter().map(|own| Partition {
                values: items(&own["Values"]).iter().map(text).collect(),
                location: text(&own["StorageDescriptor"]["Location"]),
            }));
            match page["NextToken"].as_str().filter(|token| !token.is_empty()) {
                Some(token) => request["NextToken"] = token.into(),
                None => return Ok(all),
            }
        }
    }

    fn update_partitions(&self, table: &str, storage: &StorageDescriptor) -> Result<()> {
        for some in self.list_partitions(table)?.chunks(WRITE_BATCH) {
            let update = |own: &Partition| json!({"PartitionValueList": own.values, "PartitionInput": partition_input(storage, own)});
            let entries: Value = some.iter().map(update).collect();
            let request = json!({"DatabaseName": self.database, "TableName": table, "Entries": entries});
            self.call_unless("BatchUpdatePartition", request, NOT_FOUND)?;
        }
        Ok(())
    }
}

impl Metastore for Glue {
    fn has_database(&mut self) -> Result<bool> {
        Ok(self.call_unless("GetDatabase", json!({"Name": self.database}), NOT_FOUND)?.is_some())
    }

    fn create_database(&mut self) -> Result<()> {
        self.call_unless("CreateDatabase", json!({"DatabaseInput": {"Name": self.database}}), EXISTS).map(drop)
    }

    fn table(&mut self, name: &str) -> Result<Option<Entry>> {
        let request = json!({"DatabaseName": self.database, "Name": name});
        let Some(mut reply) = self.call_unless("GetTable", request, NOT_FOUND)? else { return Ok(None) };
        self.fetched = reply["Table"].take();
        let (table, storage) = (&self.fetched, &self.fetched["StorageDescriptor"]);
        let parameters = |map: &Value| serde_json::from_value(map.clone()).unwrap_or_default();
        let storage = StorageDescriptor {
            columns: columns_of(&storage["Columns"]),
            location: text(&storage["Location"]),
            input_format: text(&storage["InputFormat"]),
            output_format: text(&storage["OutputFormat"]),
            serde: text(&storage["SerdeInfo"]["SerializationLibrary"]),
            serde_parameters: parameters(&storage["SerdeInfo"]["Parameters"]),
        };
        let partition_keys = columns_of(&table["PartitionKeys"]);
        Ok(Some(Entry { storage, partition_keys, parameters: parameters(&table["Parameters"]) }))
    }

    fn create_table(&mut self, name: &str, entry: &Entry) -> Result<()> {
        self.call("CreateTable", json!({"DatabaseName": self.database, "TableInput": table_input(name, entry)}))
            .map(drop)
    }

    fn update_table(&mut self, name: &str, entry: &Entry) -> Result<()> {
        // The partitions come first, since the table's columns tell whether this is still due.
        let has_new_columns = columns_of(&self.fetched["StorageDescriptor"]["Columns"]) != entry.storage.columns;
        if has_new_columns && !entry.partition_keys.is_empty() {
            self.update_partitions(name, &entry.storage)?;
        }
        // Glue would keep each version, up to a limit.
        let mut request =
            json!({"DatabaseName": self.database, "TableInput": table_input(name, entry), "SkipArchive": true});
        for field in KEPT_FIELDS.into_iter().filter(|field| !self.fetched[field].is_null()) {
            request["TableInput"][field] = self.fetched[field].clone();
        }
        if let Some(version) = self.fetched.get("VersionId") {
            request["VersionId"] = version.clone();
        }
        self.call("UpdateTable", request).map(drop)
    }

    fn drop_table(&mut self, name: &str) -> Result<()> {
        // Glue deletes a table's partitions only later, and a new table of its name could meet them.
        if !items(&self.fetched["PartitionKeys"]).is_empty() {
            let partitions = self.partitions(name)?;
            self.drop_partitions(name, &partitions.iter().collect::<Vec<_>>())?;
        }
        self.call_unless("DeleteTable", json!({"DatabaseName": self.database, "Name": name}), NOT_FOUND).map(drop)
    }

    fn partitions(&mut self, table: &str) -> Result<Vec<Vec<String>>> {
        Ok(self.list_partitions(table)?.into_iter().map(|partition| partition.values).collect())
    }

    fn add_partitions(&mut self, table: &str, storage: &StorageDescriptor, partitions: &[&Partition]) -> Result<()> {
        for some in partitions.chunks(WRITE_BATCH) {
            let inputs: Value = some.iter().map(|own| partition_input(storage, own)).collect();
            let request = json!({"DatabaseName": self.database, "TableName": table, "PartitionInputList": inputs});
            self.call_unless("BatchCreatePartition", request, EXISTS)?;
        }
        Ok(())
    }

    fn drop_partitions(&mut self, table: &str, partitions: &[&Vec<String>]) -> Result<()> {
        for some in partitions.chunks(DELETE_BATCH) {
            let lists: Value = some.iter().map(|values| json!({"Values": values})).collect();
            let request = json!({"DatabaseName": self.database, "TableName": table, "PartitionsToDelete": lists});
            self.call_unless("BatchDeletePartition", request, NOT_FOUND)?;
        }
        Ok(())
    }
}
