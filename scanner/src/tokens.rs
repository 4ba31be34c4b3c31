//! The forms of vendors' tokens. Most were checked against the rules of gitleaks.
//!
//! Each pattern is the shortest that counts. The finding runs on for as long as the token's alphabet does.

use crate::bytes::Class;

pub const PLAIN_ALPHABET: Class = Class::alphanumeric_and(b"_-");
pub const WIDE_ALPHABET: Class = Class::alphanumeric_and(b"_-.+/=~");

pub const PLAIN: &[&str] = &[
    // Clouds and hosting
    r"(?:AKIA|ASIA|ABIA|ACCA)[A-Z0-9]{16}",
    r"(?:AIza|GOCSPX-|LTAI|HRKU-|fo1_|tk-us-|do[opr]_v1_|nf[pcoub]_|rnd_|vc[pciark]_|sbp_|sb_secret_|napi_)[\w-]{20}",
    r"(?:AKCp|cmVmd|cfut_|cfat_|tskey-|pul-|ico-|pnu_|sha256~|dckr_pat_|dckr_oat_|AVNS_|CCIPAT_|bkua_)[\w-]{16}",
    r"v1\.0-[a-f0-9]{24}-",
    r"dapi[a-f0-9]{32}",
    // Code hosts and package registries
    r"(?:gh[pousr]_|github_pat_|GR1348941|ATBB|sgp_|npm_|pypi-|rubygems_|CLOJARS_|rdme_)[\w-]{20}",
    r"oy2[a-z0-9]{43}",
    // Models and sandboxes
    r"(?:sk-|sk_|hf_|api_org_|pplx-|gsk_|xai-|r8_|nvapi-|pcsk_|tvly-|lsv2_|fw_|csk-|jina_|e2b_|dtn_)[\w-]{20}",
    // Payments and shops
    r"(?:[sr]k_(?:test|live|prod)_|whsec_|FLWSECK[_-]|duffel_(?:test|live)_|shippo_(?:test|live)_)[\w-]{10}",
    r"(?:shp(?:at|ca|pa|ss)_|sq0(?:atp|csp)-|EZ[AT]K|rzp_(?:test|live)_)[\w-]{14}",
    // Messaging and work tools
    r"(?:xox[abeoprs]-|xapp-|xkeysib-|xsmtpsib-|lin_(?:api|oauth)_|ntn_|figd_|fio-u-|PMAK-|p8e-|sm_[aps]at_)[\w-]{16}",
    r"(?:SK|key-)[0-9a-f]{32}",
    r"secret_[A-Za-z0-9]{43}",
    r"pat-(?:na|eu)\d-[\w-]{30}",
    r"API-[A-Z0-9]{26}",
    // Monitoring and secret stores
    r"(?:glsa_|sntryu_|NR(?:AK|II|AA)-|sq[upa]_|ph[xs]_|AGE-SECRET-KEY-1|dp\.(?:pt|ct|sa|scim|audit)\.)[\w-]{20}",
    r"hv[sbr]\.[\w-]{20}",
    r"A3-[A-Z0-9]{6}-[A-Z0-9-]{24}",
];

/// Those that can hold a dot or base64's signs.
pub const WIDE: &[&str] = &[
    r"eyJ[\w-]{8,}\.[\w-]{8}",
    r"gl(?:pat|rt|cbt|dt|ffct|ft|imt|agent|oas|ptt|soat)-[\w-]{20}",
    r"(?:ya29\.|1//0|SG\.|dt0[cs]\d\d\.|dp\.st\.|pscale_(?:tkn|oauth|pw)_|xoxe\.|sl\.u\.|ATATT3|ATCTT3)[\w.=-]{24}",
    r"(?:ABSK|bedrock-api-key-|ops_eyJ|glc_|sntrys_|fm[12][ar]?_|eyJrIjoi|EAA[ACM][a-zA-Z])[\w+/=-]{32}",
    r"[ps]at\.[\w-]{22}\.\w{24}\.",
];

/// These start like any word or number, so a stream never waits for one to be finished.
pub const UNMARKED: &[&str] = &[
    r"pat[A-Za-z0-9]{14}\.[a-f0-9]{64}",
    r"[A-Za-z0-9]{14}\.atlasv1\.[\w=-]{40}",
    r"[\w~.]{3}\dQ~[\w~.-]{31}",
    r"\d{8,10}:AA[\w-]{32}",
    r"[a-f0-9]{32}-us\d",
];

/// What gives each of those away, at most [`LANDMARK_AFTER`] bytes from its start.
pub const LANDMARKS: &str = r"pat[A-Za-z0-9]{14}\.|\.atlasv1\.|\dQ~|:AA[\w-]{32}|-us\d";
pub const LANDMARK_AFTER: usize = 32;

/// URLs whose path, from here on, is the secret.
pub const WEBHOOK: &str =
    r"(?:hooks\.slack\.com/(?:services|workflows|triggers)|discord(?:app)?\.com/api/webhooks|office\.com/webhookb2)/";
