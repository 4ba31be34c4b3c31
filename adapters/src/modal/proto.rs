//! The numbers of the fields and values that the gateway reads or writes, named as in `modal_proto` of Modal's SDK 1.7.1.

use crate::wire::proto::fields;

fields! {
    /// Any request about one sandbox, such as `SandboxWaitRequest`.
    AnySandboxRequest { SANDBOX_ID = 1 }
    /// Any request to the command router. Only those about an exec have `EXEC_ID`.
    AnyTaskRequest { TASK_ID = 1, EXEC_ID = 2 }
    /// Any request about one image, and any reply that names a new one.
    AnyImageMessage { IMAGE_ID = 1 }
    /// Any message that is one list, such as `UploadUrlList` or `VolumeListResponse`.
    AnyList { ITEMS = 1 }
    /// Any request about one volume, a mount of one, and the reply that names a new one.
    AnyVolumeMessage { VOLUME_ID = 1 }
    AppGetOrCreateRequest { APP_NAME = 1, OBJECT_CREATION_TYPE = 3 }
    AppGetOrCreateResponse { APP_ID = 1 }
    AuthTokenGetResponse { TOKEN = 1 }
    BaseImage { IMAGE_ID = 1, DOCKER_TAG = 2 }
    BlobCreateRequest { CONTENT_MD5 = 1, CONTENT_LENGTH = 3 }
    BlobCreateResponse { BLOB_IDS = 4, UPLOAD_URLS = 5, MULTIPARTS = 6 }
    CommandRouterAccess { JWT = 1, URL = 2 }
    /// Any step with a file. Those with an open one have its descriptor, and the others a path.
    AnyFileRequest { FILE_DESCRIPTOR = 1, PATH = 1, DATA = 2 }
    ContainerFileOpenRequest { PATH = 2, MODE = 3 }
    ContainerFilesystemExecRequest {
        OPEN = 1, WRITE = 2, READ = 3, FLUSH = 4, READ_LINE = 5, SEEK = 6, DELETE_BYTES = 7, REPLACE_BYTES = 8, CLOSE = 9,
        TASK_ID = 10, LS = 11, MKDIR = 12, RM = 13, WATCH = 14,
    }
    /// `ContainerFilesystemExecGetOutputRequest` has the same `EXEC_ID`.
    ContainerFilesystemExecResponse { EXEC_ID = 1, FILE_DESCRIPTOR = 2 }
    FilesystemRuntimeOutputBatch { ERROR = 2 }
    SystemErrorMessage { CODE = 1, MESSAGE = 2 }
    EnvironmentGetOrCreateRequest { OBJECT_CREATION_TYPE = 2 }
    EnvironmentGetOrCreateResponse { METADATA = 2 }
    EnvironmentMetadata { SETTINGS = 2 }
    EnvironmentSettings { IMAGE_BUILDER_VERSION = 1 }
    ExecCommand { ARGV = 1 }
    GenericResult { STATUS = 1, EXITCODE = 3 }
    GpuConfig { TYPE = 1, COUNT = 2, GPU_TYPE = 4 }
    Image {
        BASE_IMAGES = 5, DOCKERFILE_COMMANDS = 6, SECRET_IDS = 12, BUILD_FUNCTION_DEF = 14, CONTEXT_MOUNT_ID = 15,
        IMAGE_REGISTRY_CONFIG = 17, BUILD_FUNCTION_GLOBALS = 18, BUILD_FUNCTION = 21, VOLUME_MOUNTS = 23,
    }
    ImageGetOrCreateRequest {
        IMAGE = 2, APP_ID = 4, EXISTING_IMAGE_ID = 5, BUILD_FUNCTION_ID = 6, BUILDER_VERSION = 9,
    }
    ImageGetOrCreateResponse { IMAGE_ID = 1, RESULT = 2 }
    ImageJoinStreamingRequest { IMAGE_ID = 1, TIMEOUT = 2 }
    ImageJoinStreamingResponse { RESULT = 1 }
    ImageRegistryConfig { SECRET_ID = 2 }
    MountFile { FILENAME = 1 }
    MountGetOrCreateRequest { DEPLOYMENT_NAME = 1, OBJECT_CREATION_TYPE = 4, FILES = 5 }
    MountGetOrCreateResponse { MOUNT_ID = 1 }
    MultiPartUpload { PART_LENGTH = 1, UPLOAD_URLS = 2, COMPLETION_URL = 3 }
    NetworkAccess { NETWORK_ACCESS_TYPE = 1, ALLOWED_CIDRS = 2, ALLOWED_DOMAINS = 3 }
    OutboundPolicy { TLS_DECRYPTION = 1, ROUTES = 2 }
    TlsDecryption { ALLOWED = 1 }
    Route { IP = 1, TLS = 2, HTTPS = 3, ANY = 4 }
    /// Any kind of route. `DESTINATIONS` are its CIDRs or its domains.
    AnyRoute { DESTINATIONS = 3, HEADER_REPLACEMENTS = 10, REDIRECT = 20 }
    Redirect { BLOCK = 1 }
    HeaderReplacement { SECRET_ID = 1, HEADERS = 2 }
    ExperimentalOutboundPolicy { HEADER_REPLACEMENTS = 1 }
    ExperimentalHeaderReplacement { DOMAIN = 1, SECRET_ID = 4, HEADERS = 5 }
    PortSpec { PORT = 1, UNENCRYPTED = 2 }
    PortSpecs { PORTS = 1 }
    Probe { EXEC_COMMAND = 2 }
    Resources { MEMORY_MB = 2, MILLI_CPU = 3, GPU_CONFIG = 4, MEMORY_MB_MAX = 5, MILLI_CPU_MAX = 7 }
    RpcRetryPolicy { RETRY_AFTER_SECS = 1 }
    RpcStatus { CODE = 1, MESSAGE = 2, DETAILS = 3 }
    Sandbox {
        ENTRYPOINT_ARGS = 1, MOUNT_IDS = 2, IMAGE_ID = 3, SECRET_IDS = 4, RESOURCES = 5, TIMEOUT_SECS = 7, WORKDIR = 8,
        NFS_MOUNTS = 9, BLOCK_NETWORK = 11, S3_MOUNTS = 12, VOLUME_MOUNTS = 13, CLOUD_BUCKET_MOUNTS = 14, PTY_INFO = 15,
        SCHEDULER_PLACEMENT = 17, WORKER_ID = 19, OPEN_PORTS = 20, I6PN_ENABLED = 21, NETWORK_ACCESS = 22,
        PROXY_ID = 23, EXPERIMENTAL_OPTIONS = 31, CUSTOM_DOMAIN = 36, INCLUDE_OIDC_IDENTITY_TOKEN = 37,
        READINESS_PROBE = 38, ENVIRONMENT_VARIABLES = 40, EXPERIMENTAL_OPTIONS_V2 = 41,
        EXPERIMENTAL_OUTBOUND_POLICY = 42, INCLUDE_X509_SVID = 43, OUTBOUND_POLICY = 44, OIDC_SUBJECT_VERSION = 45,
        RANKED_GPUS = 47, OIDC_IDENTITY_TOKEN_TTL_SECS = 49,
    }
    SandboxCreateConnectTokenRequest { PORT = 3 }
    /// `SandboxCreateRequest` has the same `APP_ID`, `DEFINITION` and `TAGS`, and ends there.
    SandboxCreateV2Request {
        APP_ID = 1, DEFINITION = 2, EPHEMERAL_SECRETS = 3, TAGS = 4, SECRET_SOURCES = 6,
        OUTBOUND_POLICY_EPHEMERAL_SECRETS = 7,
    }
    /// `SandboxCreateResponse` has the same `SANDBOX_ID`.
    SandboxCreateV2Response { SANDBOX_ID = 1, TUNNELS = 2, TASK_ID = 3, METADATA = 4, COMMAND_ROUTER_ACCESS = 5, SANDBOX_TOKEN = 6 }
    SandboxEntry { SANDBOX = 1 }
    /// `TaskGetCommandRouterAccessRequest` has its task in the first of these.
    SandboxGetCommandRouterAccessRequest { SANDBOX_ID = 1, TASK_ID = 2 }
    SandboxGetExitSnapshotResponse { SUCCESS = 1 }
    SandboxGetTaskIdResponse { TASK_ID = 1, TASK_RESULT = 2 }
    SandboxGetTunnelsResponse { TUNNELS = 2 }
    SandboxHandleMetadata { APP_ID = 2 }
    SandboxInfo { ID = 1, CREATED_AT = 3, TUNNELS = 15 }
    SandboxListRequest { BEFORE_TIMESTAMP = 2 }
    /// `SandboxListPageResponse` and `SandboxGetByNameResponse` have a `SandboxEntry` for each.
    SandboxListResponse { SANDBOXES = 1 }
    SandboxSetOutboundPolicyRequest { OUTBOUND_POLICY = 2, EPHEMERAL_SECRETS = 3 }
    SandboxStdinWriteRequest { INPUT = 2, INDEX = 3, EOF = 4 }
    SandboxStdinWriteV2Request { OFFSET = 2, DATA = 3, EOF = 4 }
    SandboxTagsSetRequest { SANDBOX_ID = 2, TAGS = 3 }
    /// `SandboxTerminateResponse` calls it `existing_result`.
    SandboxWaitResponse { RESULT = 1 }
    SchedulerPlacement { REGIONS = 4 }
    SecretGetOrCreateRequest { DEPLOYMENT_NAME = 1, OBJECT_CREATION_TYPE = 4, ENV_DICT = 5 }
    SecretGetOrCreateResponse { SECRET_ID = 1 }
    SecretSource { SECRET_ID = 1, ENV = 2 }
    StringMap { CONTENTS = 1 }
    TaskExecStartRequest {
        COMMAND_ARGS = 3, STDOUT_CONFIG = 4, STDERR_CONFIG = 5, WORKDIR = 7, SECRET_IDS = 8, PTY_INFO = 9, ENV = 12,
        SECRET_SOURCES = 13,
    }
    TaskExecStdinWriteRequest { OFFSET = 3, DATA = 4, EOF = 5 }
    TaskExecStdinWriteStreamRequest { START = 1, DATA = 2, END = 3 }
    TaskExecStdinWriteStreamStart { TASK_ID = 1, EXEC_ID = 2, OFFSET = 3 }
    TaskExecStdioReadRequest { FILE_DESCRIPTOR = 4 }
    /// `SandboxStdioReadV2Response` has the same.
    TaskExecStdioReadResponse { DATA = 1 }
    TaskLogs { DATA = 1 }
    TaskLogsBatch { ITEMS = 2 }
    TaskExecWaitResponse { CODE = 1, SIGNAL = 2 }
    /// The requests to snapshot and to unmount a directory have the same `PATH`.
    TaskMountDirectoryRequest { PATH = 2, IMAGE_ID = 3 }
    TaskSetNetworkAccessRequest { NETWORK_ACCESS = 2 }
    TaskSnapshotFilesystemRequest { SNAPSHOT_ID = 2 }
    TunnelData { HOST = 1, PORT = 2, CONTAINER_PORT = 5 }
    VolumeGetOrCreateRequest { DEPLOYMENT_NAME = 1, OBJECT_CREATION_TYPE = 4 }
    VolumeListItem { LABEL = 1, VOLUME_ID = 2 }
    /// `google.protobuf.Any`.
    Any { TYPE_URL = 1, VALUE = 2 }
}

// The values of enums.
fields! {
    FileDescriptor { STDOUT = 0, STDERR = 1 }
    GenericStatus { UNSPECIFIED = 0, SUCCESS = 1, TERMINATED = 3, TIMEOUT = 4 }
    NetworkAccessType { UNSPECIFIED = 0, OPEN = 1, BLOCKED = 2, ALLOWLIST = 3 }
    ObjectCreationType { UNSPECIFIED = 0, CREATE_IF_MISSING = 1, ANONYMOUS_OWNED_BY_APP = 4, EPHEMERAL = 5 }
    StdioConfig { PIPE = 1, STDOUT = 2 }
}
