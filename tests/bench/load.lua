-- wrk's script: E2B exec calls, each with a command from a file and a number that makes it distinct.
local commands, count, headers, pause = {}, 0, {}, nil
local run
local callers = {}

function init(args)
   run, pause = args[2], tonumber(args[3])
   for line in io.lines(args[1]) do
      commands[#commands + 1] = { line:match("^(%S+) (.*)$") }
   end
   if args[4] then
      for line in io.lines(args[4]) do callers[#callers + 1] = { line:match("^(%S+) (%S+)$") } end
   end
   for name, value in pairs(wrk.headers) do headers[name] = value end
   if pause > 0 then delay = function() return pause end end
end

function request()
   count = count + 1
   local encoded, text = unpack(commands[count % #commands + 1])
   local message = '{"process":{"cmd":"/bin/bash","args":["-l","-c","' .. text .. '\\n# ' .. run .. count
      .. '"],"cwd":"/testbed"},"stdin":false}'
   local size = #message
   local prefix = string.char(0, 0, math.floor(size / 65536), math.floor(size / 256) % 256, size % 256)
   -- nginx cannot show auth_request a body, so that stack is handed the command in a header.
   if headers["X-Command"] then headers["X-Command"] = encoded .. "." .. run .. count end
   if #callers > 0 then headers["E2b-Sandbox-Id"], headers["X-Access-Token"] = unpack(callers[count % #callers + 1]) end
   return wrk.format("POST", "/process.Process/Start", headers, prefix .. message)
end

function done(summary, latency)
   local errors = summary.errors
   io.write(string.format('\n{"calls":%d,"seconds":%f,"errors":%d,"p50":%d,"p99":%d}\n', summary.requests,
      summary.duration / 1e6, errors.status + errors.connect + errors.read + errors.write + errors.timeout,
      latency:percentile(50), latency:percentile(99)))
end
