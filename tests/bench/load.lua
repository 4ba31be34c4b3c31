-- wrk's script: exec calls, each with a command from a file and a number that makes it distinct.
local commands, count, headers, pause = {}, 0, {}, nil
local run, wire
local callers = {}

local function frame(message)
   local size = #message
   return string.char(0, 0, math.floor(size / 65536), math.floor(size / 256) % 256, size % 256) .. message
end

-- A protobuf field of under 16 KiB.
local function field(tag, text)
   local size = #text < 128 and string.char(#text) or string.char(128 + #text % 128, math.floor(#text / 128))
   return string.char(tag * 8 + 2) .. size .. text
end

-- Each gives a call's path and body. `command.json` is escaped, and `command.raw` is not.
local wires = {}

function wires.e2b(command)
   return "/process.Process/Start", frame('{"process":{"cmd":"/bin/bash","args":["-l","-c","' .. command.json .. '\\n# '
      .. run .. count .. '"],"cwd":"/testbed"},"stdin":false}')
end

function wires.daytona(command)
   return wrk.path, '{"command":"' .. command.json .. '\\n# ' .. run .. count .. '","cwd":"/testbed"}'
end

-- Every second call waits for an exec that was started a while ago.
function wires.modal()
   local router, number = "/modal.task_command_router.TaskCommandRouter/", math.floor(count / 2)
   if count % 2 == 1 and number > 100 then
      return router .. "TaskExecWait", frame(field(1, "ta-1") .. field(2, run .. (count - 201)))
   end
   local line = commands[number % #commands + 1].raw .. "\n# " .. run .. count
   return router .. "TaskExecStart", frame(field(1, "ta-1") .. field(2, run .. count) .. field(3, "bash")
      .. field(3, "-c") .. field(3, line) .. field(7, "/testbed"))
end

function init(args)
   run, pause, wire = args[2], tonumber(args[3]), wires[args[4]]
   for line in io.lines(args[1]) do
      local encoded, hex, json = line:match("^(%S+) (%S+) (.*)$")
      local raw = hex:gsub("..", function(pair) return string.char(tonumber(pair, 16)) end)
      commands[#commands + 1] = { encoded = encoded, raw = raw, json = json }
   end
   if args[5] then
      for line in io.lines(args[5]) do callers[#callers + 1] = { line:match("^(%S+) (%S+)$") } end
   end
   for name, value in pairs(wrk.headers) do headers[name] = value end
   if pause > 0 then delay = function() return pause end end
end

function request()
   count = count + 1
   local command = commands[count % #commands + 1]
   local path, body = wire(command)
   -- nginx cannot show auth_request a body, so that stack is handed the command in a header.
   if headers["X-Command"] then headers["X-Command"] = command.encoded .. "." .. run .. count end
   if #callers > 0 then headers["E2b-Sandbox-Id"], headers["X-Access-Token"] = unpack(callers[count % #callers + 1]) end
   return wrk.format("POST", path, headers, body)
end

function done(summary, latency)
   local errors = summary.errors
   io.write(string.format('\n{"calls":%d,"seconds":%f,"errors":%d,"p50":%d,"p99":%d}\n', summary.requests,
      summary.duration / 1e6, errors.status + errors.connect + errors.read + errors.write + errors.timeout,
      latency:percentile(50), latency:percentile(99)))
end
