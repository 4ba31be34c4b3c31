// Lets every agent build images and keep volumes of its own. Each build step is decided as well.

@id("own-images")
permit (principal, action == Action::"manageProvider", resource)
when { context.own == "image" };

@id("own-volumes")
permit (principal, action == Action::"manageProvider", resource)
when { context.own == "volume" };
