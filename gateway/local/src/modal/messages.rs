//! The parts of Modal's protobuf messages that are served here. Messages with the same fields share a type.

use std::collections::BTreeMap;

use bytes::Bytes;

/// Declares messages whose fields read `name: type = (prost attributes)`.
macro_rules! messages {
    ($($(#[$doc:meta])* $name:ident { $($field:ident: $type:ty = ($($kind:tt)*)),* $(,)? })*) => {$(
        $(#[$doc])*
        #[derive(Clone, PartialEq, prost::Message)]
        pub struct $name { $(#[prost($($kind)*)] pub $field: $type),* }
    )*};
}

pub const SUCCESS: i32 = 1;
pub const FAILURE: i32 = 2;
pub const TERMINATED: i32 = 3;
pub const TIMEOUT: i32 = 4;

type Map = BTreeMap<String, String>;

messages! {
    /// Any message whose first field is an id, a name or a token.
    Named { name: String = (string, tag = "1") }
    /// Any message whose first two fields are text.
    Pair { first: String = (string, tag = "1"), second: String = (string, tag = "2") }
    Outcome { status: i32 = (int32, tag = "1"), exitcode: i32 = (int32, tag = "3") }
    Environment { id: String = (string, tag = "1"), metadata: Option<EnvironmentMetadata> = (message, optional, tag = "2") }
    EnvironmentMetadata { name: String = (string, tag = "1"), settings: Option<Named> = (message, optional, tag = "2") }
    /// An image with its build's outcome, or a task with its sandbox's.
    Finished { id: String = (string, tag = "1"), result: Option<Outcome> = (message, optional, tag = "2") }
    Build { recipe: Vec<u8> = (bytes, tag = "2") }
    Recipe {
        bases: Vec<Named> = (message, repeated, tag = "5"),
        commands: Vec<String> = (string, repeated, tag = "6"),
        context: String = (string, tag = "15"),
    }
    Texts { items: Vec<String> = (string, repeated, tag = "1") }
    PutFile {
        sha256: String = (string, tag = "2"),
        data: Option<Bytes> = (bytes = "bytes", optional, tag = "3"),
        blob: String = (string, tag = "5"),
    }
    Exists { exists: bool = (bool, tag = "2") }
    Blob { ids: Vec<String> = (string, repeated, tag = "4"), urls: Option<Texts> = (message, optional, tag = "5") }
    MountFile { name: String = (string, tag = "1"), sha256: String = (string, tag = "3"), mode: u32 = (uint32, tag = "5") }
    Mount { files: Vec<MountFile> = (message, repeated, tag = "5") }
    NewVolume { name: String = (string, tag = "1"), creation: i32 = (int32, tag = "4") }
    /// Each item has a name and an id.
    VolumeList { items: Vec<Pair> = (message, repeated, tag = "1") }
    ImageJoined { result: Option<Outcome> = (message, optional, tag = "1"), eof: bool = (bool, tag = "4") }
    NewSecret { name: String = (string, tag = "1"), env: Map = (btree_map = "string, string", tag = "5") }
    StringMap { contents: Map = (btree_map = "string, string", tag = "1") }
    SecretSource { id: String = (string, tag = "1"), env: Option<StringMap> = (message, optional, tag = "2") }
    Port { port: u32 = (uint32, tag = "1") }
    Ports { ports: Vec<Port> = (message, repeated, tag = "1") }
    Terminal { rows: u32 = (uint32, tag = "2"), cols: u32 = (uint32, tag = "3") }
    Access { kind: i32 = (int32, tag = "1"), cidrs: Vec<String> = (string, repeated, tag = "2") }
    Flag { is_set: bool = (bool, tag = "1") }
    /// Any kind of route. The one redirect that is served is a block.
    Destinations { list: Vec<String> = (string, repeated, tag = "3"), redirect: Option<Vec<u8>> = (bytes, optional, tag = "20") }
    Route {
        ip: Option<Destinations> = (message, optional, tag = "1"),
        tls: Option<Destinations> = (message, optional, tag = "2"),
        https: Option<Destinations> = (message, optional, tag = "3"),
        any: Option<Destinations> = (message, optional, tag = "4"),
    }
    Policy { decryption: Option<Flag> = (message, optional, tag = "1"), routes: Vec<Route> = (message, repeated, tag = "2") }
    SetPolicy { policy: Option<Policy> = (message, optional, tag = "2") }
    SetAccess { access: Option<Access> = (message, optional, tag = "2") }
    Definition {
        access: Option<Access> = (message, optional, tag = "22"),
        experimental_policy: Option<Vec<u8>> = (bytes, optional, tag = "42"),
        policy: Option<Policy> = (message, optional, tag = "44"),
        entrypoint: Vec<String> = (string, repeated, tag = "1"),
        mounts: Vec<String> = (string, repeated, tag = "2"),
        volumes: Vec<Named> = (message, repeated, tag = "13"),
        image_id: String = (string, tag = "3"),
        secret_ids: Vec<String> = (string, repeated, tag = "4"),
        timeout_secs: u32 = (uint32, tag = "7"),
        workdir: String = (string, tag = "8"),
        terminal: Option<Terminal> = (message, optional, tag = "15"),
        open_ports: Option<Ports> = (message, optional, tag = "20"),
        name: String = (string, tag = "30"),
        env: Option<StringMap> = (message, optional, tag = "40"),
    }
    /// Both generations' create requests, but for field 3, which differs.
    Create {
        app_id: String = (string, tag = "1"),
        definition: Option<Definition> = (message, optional, tag = "2"),
        tags: Vec<Pair> = (message, repeated, tag = "4"),
        secret_sources: Vec<SecretSource> = (message, repeated, tag = "6"),
    }
    CreateV2 { ephemeral_secrets: Option<StringMap> = (message, optional, tag = "3") }
    Handle { result: Option<Outcome> = (message, optional, tag = "1"), app_id: String = (string, tag = "2") }
    Found { id: String = (string, tag = "1"), handle: Option<Handle> = (message, optional, tag = "2") }
    CreatedV2 {
        id: String = (string, tag = "1"),
        tunnels: Vec<Tunnel> = (message, repeated, tag = "2"),
        task_id: String = (string, tag = "3"),
        handle: Option<Handle> = (message, optional, tag = "4"),
        router: Option<Pair> = (message, optional, tag = "5"),
        token: String = (string, tag = "6"),
    }
    Tunnel { host: String = (string, tag = "1"), port: u32 = (uint32, tag = "2"), container_port: u32 = (uint32, tag = "5") }
    Tunnels { tunnels: Vec<Tunnel> = (message, repeated, tag = "2") }
    NewConnectToken { port: u32 = (uint32, tag = "3") }
    Wait { timeout: f32 = (float, tag = "2") }
    Waited { result: Option<Outcome> = (message, optional, tag = "1"), handle: Option<Handle> = (message, optional, tag = "2") }
    State { state: i32 = (int32, tag = "1"), exit_code: Option<i32> = (int32, optional, tag = "7"), is_running: bool = (bool, tag = "12") }
    Status { status: Option<State> = (message, optional, tag = "1") }
    Tags { tags: Vec<Pair> = (message, repeated, tag = "1") }
    SetTags { id: String = (string, tag = "2"), tags: Vec<Pair> = (message, repeated, tag = "3") }
    List { app_id: String = (string, tag = "1"), before: f64 = (double, tag = "2"), tags: Vec<Pair> = (message, repeated, tag = "5") }
    ListPage { app_id: String = (string, tag = "1"), tags: Vec<Pair> = (message, repeated, tag = "2") }
    Info {
        id: String = (string, tag = "1"),
        created_at: f64 = (double, tag = "3"),
        task: Option<Named> = (message, optional, tag = "4"),
        app_id: String = (string, tag = "5"),
        tags: Vec<Pair> = (message, repeated, tag = "6"),
        name: String = (string, tag = "7"),
        tunnels: Vec<Tunnel> = (message, repeated, tag = "15"),
        handle: Option<Handle> = (message, optional, tag = "16"),
    }
    /// A list of sandboxes, or one entry of a page.
    Infos { sandboxes: Vec<Info> = (message, repeated, tag = "1") }
    /// A page of entries, or the one that a name leads to.
    Entries { entries: Vec<Infos> = (message, repeated, tag = "1") }
    GetLogs { descriptor: i32 = (int32, tag = "2"), last_entry: String = (string, tag = "4") }
    Logs { items: Vec<Named> = (message, repeated, tag = "2"), entry: String = (string, tag = "5"), eof: bool = (bool, tag = "14") }
    WriteV1 { data: Bytes = (bytes = "bytes", tag = "2"), eof: bool = (bool, tag = "4") }

    FileStep {
        open: Option<FileOpen> = (message, optional, tag = "1"),
        write: Option<FileWrite> = (message, optional, tag = "2"),
        read: Option<FileRead> = (message, optional, tag = "3"),
        flush: Option<Named> = (message, optional, tag = "4"),
        read_line: Option<Named> = (message, optional, tag = "5"),
        seek: Option<FileSeek> = (message, optional, tag = "6"),
        close: Option<Named> = (message, optional, tag = "9"),
        task_id: String = (string, tag = "10"),
        list: Option<Named> = (message, optional, tag = "11"),
        make_directory: Option<Tree> = (message, optional, tag = "12"),
        remove: Option<Tree> = (message, optional, tag = "13"),
    }
    FileOpen { path: String = (string, tag = "2"), mode: String = (string, tag = "3") }
    FileWrite { descriptor: String = (string, tag = "1"), data: Bytes = (bytes = "bytes", tag = "2") }
    FileRead { descriptor: String = (string, tag = "1"), bytes: Option<u32> = (uint32, optional, tag = "2") }
    FileSeek { descriptor: String = (string, tag = "1"), offset: i32 = (int32, tag = "2"), whence: i32 = (int32, tag = "3") }
    Tree { path: String = (string, tag = "1"), is_deep: bool = (bool, tag = "2") }
    FileStepStarted { id: String = (string, tag = "1"), descriptor: Option<String> = (string, optional, tag = "2") }
    SystemError { code: i32 = (int32, tag = "1"), message: String = (string, tag = "2") }
    FileOutput {
        output: Vec<Vec<u8>> = (bytes, repeated, tag = "1"),
        error: Option<SystemError> = (message, optional, tag = "2"),
        eof: bool = (bool, tag = "4"),
    }

    Exec {
        exec_id: String = (string, tag = "2"),
        argv: Vec<String> = (string, repeated, tag = "3"),
        stderr: i32 = (int32, tag = "5"),
        timeout_secs: u32 = (uint32, tag = "6"),
        workdir: String = (string, tag = "7"),
        secret_ids: Vec<String> = (string, repeated, tag = "8"),
        terminal: Option<Terminal> = (message, optional, tag = "9"),
        env: Map = (btree_map = "string, string", tag = "12"),
        secret_sources: Vec<SecretSource> = (message, repeated, tag = "13"),
    }
    Exited { code: Option<i32> = (int32, optional, tag = "1"), signal: Option<i32> = (int32, optional, tag = "2") }
    Read { exec_id: String = (string, tag = "2"), offset: u64 = (uint64, tag = "3"), descriptor: i32 = (int32, tag = "4") }
    ReadEntrypoint { offset: u64 = (uint64, tag = "2"), descriptor: i32 = (int32, tag = "3") }
    Output { data: Bytes = (bytes = "bytes", tag = "1") }
    EntrypointOutput { data: Bytes = (bytes = "bytes", tag = "1"), offset: u64 = (uint64, tag = "2") }
    Write {
        task_id: String = (string, tag = "1"),
        exec_id: String = (string, tag = "2"),
        offset: u64 = (uint64, tag = "3"),
        data: Bytes = (bytes = "bytes", tag = "4"),
        eof: bool = (bool, tag = "5"),
    }
    WriteEntrypoint { offset: u64 = (uint64, tag = "2"), data: Bytes = (bytes = "bytes", tag = "3"), eof: bool = (bool, tag = "4") }
    WriteStream {
        start: Option<Write> = (message, optional, tag = "1"),
        data: Bytes = (bytes = "bytes", tag = "2"),
        end: Option<Named> = (message, optional, tag = "3"),
    }
    Written { bytes: u64 = (uint64, tag = "1"), closed: bool = (bool, tag = "2") }
}
