//! Reads a standard `clouds.yaml`, with the `secure.yaml` beside it. No error quotes either, since both hold secrets.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, anyhow, bail};
use reqwest::Url;
use serde_json::{Value, json};

/// One cloud's entry. It has no `Debug`, so that it cannot end up in a log.
#[derive(Clone, PartialEq)]
pub(crate) struct Config {
    pub(super) tokens_url: Url,
    /// The body of Keystone's login call.
    pub(super) login: Value,
    pub(super) region: Option<String>,
    pub(super) interface: String,
    /// By service type.
    pub(super) endpoint_overrides: BTreeMap<String, String>,
    pub(super) verify: bool,
    pub(super) ca_pem: Option<Vec<u8>>,
    /// A client certificate and its key.
    pub(super) identity_pem: Option<Vec<u8>>,
}

/// Each entry, or what is wrong with it.
pub(crate) type Configs = BTreeMap<String, Result<Config, String>>;

pub(crate) fn load(file: &Path) -> anyhow::Result<Configs> {
    let mut document = read(file)?;
    let secure = file.with_file_name("secure.yaml");
    if secure.exists() {
        merge(&mut document, read(&secure)?);
    }
    let clouds = document["clouds"].as_object().with_context(|| format!("{} has no `clouds`", file.display()))?;
    let folder = file.parent().unwrap_or(Path::new("."));
    let entry =
        |(name, entry): (&String, _)| (name.clone(), parse(entry, folder).map_err(|error| format!("{error:#}")));
    Ok(clouds.iter().map(entry).collect())
}

fn read(file: &Path) -> anyhow::Result<Value> {
    let text = fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))?;
    let scalars: Text = serde_saphyr::from_str(&text).map_err(|error| {
        let line = error.location().map(|it| format!(", near line {}", it.line())).unwrap_or_default();
        anyhow!("{} is not valid YAML{line}", file.display())
    })?;
    Ok(scalars.0)
}

/// A YAML document whose secrets are read as written: the password `0x10` is not the number 16.
struct Text(Value);

impl<'de> serde::Deserialize<'de> for Text {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(serde::Deserialize)]
        struct Document {
            clouds: Option<BTreeMap<String, Entry>>,
        }
        #[derive(serde::Deserialize)]
        struct Entry {
            auth: Option<BTreeMap<String, Option<String>>>,
            #[serde(flatten)]
            rest: serde_json::Map<String, Value>,
        }
        let entry = |(name, Entry { auth, mut rest })| {
            rest.insert("auth".to_owned(), json!(auth.unwrap_or_default()));
            (name, Value::Object(rest))
        };
        let clouds = Document::deserialize(deserializer)?.clouds;
        Ok(Self(json!({"clouds": clouds.map(|it| it.into_iter().map(entry).collect::<serde_json::Map<_, _>>())})))
    }
}

fn merge(base: &mut Value, over: Value) {
    match (base, over) {
        (Value::Object(base), Value::Object(over)) => {
            over.into_iter().for_each(|(key, value)| merge(base.entry(key).or_insert(Value::Null), value));
        }
        (_, Value::Null) => {}
        (base, over) => *base = over,
    }
}

fn text<'a>(value: &'a Value, key: &str) -> Option<&'a str> {
    value[key].as_str().filter(|it| !it.is_empty())
}

fn parse(entry: &Value, folder: &Path) -> anyhow::Result<Config> {
    let url = text(&entry["auth"], "auth_url").context("auth.auth_url is missing")?.trim_end_matches('/');
    let url = Url::parse(&format!("{}/v3/auth/tokens", url.trim_end_matches("/v3")));
    let file = |key| {
        let path = text(entry, key).map(|path| folder.join(path));
        path.map(|path| fs::read(&path).with_context(|| format!("cannot read its {key}, {}", path.display())))
            .transpose()
    };
    let overrides =
        entry.as_object().into_iter().flatten().filter_map(|(key, url)| {
            Some((key.strip_suffix("_endpoint_override")?.to_owned(), url.as_str()?.to_owned()))
        });
    let interface = text(entry, "interface").or(text(entry, "endpoint_type")).unwrap_or("public");
    let first_region = entry["regions"][0].as_str().or(text(&entry["regions"][0], "name"));
    let key = file("key")?.unwrap_or_default();
    Ok(Config {
        tokens_url: url.ok().filter(Url::has_host).context("auth.auth_url is not a URL")?,
        login: login(&entry["auth"], text(entry, "auth_type"))?,
        region: text(entry, "region_name").or(first_region).map(str::to_owned),
        interface: interface.trim_end_matches("URL").to_owned(),
        endpoint_overrides: overrides.collect(),
        verify: entry["verify"] != false && entry["insecure"] != true,
        ca_pem: file("cacert")?,
        identity_pem: file("cert")?.map(|cert| [cert, b"\n".to_vec(), key].concat()),
    })
}

fn login(auth: &Value, auth_type: Option<&str>) -> anyhow::Result<Value> {
    let needed = |key| text(auth, key).with_context(|| format!("auth.{key} is missing"));
    let domain = |prefix: &str| {
        let by = |prefix: &str, how: &str| Some(json!({how: text(auth, &format!("{prefix}domain_{how}"))?}));
        let named = by(prefix, "id").or(by(prefix, "name")).or(by("", "id")).or(by("", "name"));
        named.unwrap_or(json!({"id": "default"}))
    };
    let user = || match text(auth, "user_id") {
        Some(id) => anyhow::Ok(json!({"id": id})),
        None => Ok(json!({"name": needed("username")?, "domain": domain("user_")})),
    };
    let guess = text(auth, "application_credential_secret").map_or("password", |_| "v3applicationcredential");
    match auth_type.unwrap_or(guess) {
        "v3applicationcredential" => {
            let secret = needed("application_credential_secret")?;
            let credential = match text(auth, "application_credential_id") {
                Some(id) => json!({"id": id, "secret": secret}),
                None => json!({"name": needed("application_credential_name")?, "user": user()?, "secret": secret}),
            };
            let identity = json!({"methods": ["application_credential"], "application_credential": credential});
            Ok(json!({"auth": {"identity": identity}}))
        }
        "password" | "v3password" => {
            let mut user = user()?;
            user["password"] = needed("password")?.into();
            let project = match (text(auth, "project_id").or(text(auth, "tenant_id")), text(auth, "tenant_name")) {
                (Some(id), _) => json!({"id": id}),
                (None, old) => json!({"name": old.map_or(needed("project_name"), Ok)?, "domain": domain("project_")}),
            };
            let identity = json!({"methods": ["password"], "password": {"user": user}});
            Ok(json!({"auth": {"identity": identity, "scope": {"project": project}}}))
        }
        other => bail!("auth_type {other:?} is not supported: use password or v3applicationcredential"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn loaded(clouds: &str, secure: Option<&str>) -> anyhow::Result<Configs> {
        let folder = tempfile::tempdir()?;
        fs::write(folder.path().join("clouds.yaml"), clouds)?;
        secure.map(|text| fs::write(folder.path().join("secure.yaml"), text)).transpose()?;
        load(&folder.path().join("clouds.yaml"))
    }

    #[test]
    fn a_password_from_secure_yaml_is_read_as_written() {
        let clouds = "clouds: {a: {identity_api_version: 3, verify: false, interface: internalURL,
            auth: {auth_url: 'https://id.example/v3/', username: u, user_domain_id: d, project_id: 0123}}}";
        let config = loaded(clouds, Some("clouds: {a: {auth: {password: 0x10}}}")).unwrap()["a"].clone().unwrap();
        let user = json!({"name": "u", "domain": {"id": "d"}, "password": "0x10"});
        assert_eq!(config.login["auth"]["identity"]["password"]["user"], user);
        assert_eq!(config.login["auth"]["scope"]["project"]["id"], "0123");
        assert_eq!(config.tokens_url.as_str(), "https://id.example/v3/auth/tokens");
        assert_eq!((config.interface.as_str(), config.verify), ("internal", false));
    }

    #[test]
    fn a_bad_entry_spoils_no_other() {
        let clouds = "clouds:
          bad: {auth: {auth_url: 'https://id.example', username: u, project_name: p}}
          good: {auth: {auth_url: 'https://id.example', application_credential_id: i, application_credential_secret: s}}";
        let configs = loaded(clouds, None).unwrap();
        assert_eq!(configs["bad"].as_ref().err().unwrap(), "auth.password is missing");
        assert!(configs["good"].is_ok());
    }

    #[test]
    fn an_error_does_not_quote_the_file() {
        let error = loaded("clouds:\n  a:\n    auth: {password: hunter2, [}", None).err().unwrap();
        assert!(!format!("{error:?}").contains("hunter2"), "{error:?}");
    }
}
