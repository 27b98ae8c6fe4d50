//! The AWS account that S3's options name, for another of AWS's services.

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey, AwsCredentialProvider};

use super::BucketClient;
use super::options::{Secrets, with_environment};
use crate::base::error::{Error, Result};

/// It asks nobody for credentials until they are first needed.
pub struct AwsAccount {
    builder: AmazonS3Builder,
    secrets: Secrets,
}

impl AwsAccount {
    /// The `options` of a pipeline's `storage` come on top of the environment.
    pub fn new(options: &[(String, String)]) -> Self {
        let options = with_environment(options, BucketClient::knows_option);
        let known = options.iter().filter_map(|(name, value)| Some((name.parse().ok()?, value)));
        let builder = known.fold(AmazonS3Builder::from_env(), |builder, (key, value)| builder.with_config(key, value));
        Self { builder, secrets: Secrets::of(&options) }
    }

    /// `None` if neither the options nor the environment name one.
    pub fn region(&self) -> Option<String> {
        let keys = [AmazonS3ConfigKey::Region, AmazonS3ConfigKey::DefaultRegion];
        keys.iter().find_map(|key| self.builder.get_config_value(key))
    }

    /// The same that S3 would be given.
    pub fn credentials(&self) -> Result<AwsCredentialProvider> {
        let bucket = self.builder.clone().with_bucket_name("unused").build();
        let misfit = |error| Error::Usage(format!("the options for AWS do not fit: {}", self.secrets.hide(error)));
        Ok(bucket.map_err(misfit)?.credentials().clone())
    }
}
